"""docs/reference/migrating.md against the other libraries' sources, our table of foreign keys, and our config."""

import ast
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import manual
from tests.support.commands import refused
from tests.support.tables import rows, section, spans
from tools import make_migration_tables
from trainctl.config.compose import compose
from trainctl.config.migration_table import TABLES
from trainctl.config.validate import validate
from trainctl.sweeps.plan import CachingLibrary

PAGE = "docs/reference/migrating.md"
LIGHTNING_1 = """
    gpus auto_lr_find auto_scale_batch_size auto_select_gpus amp_backend track_grad_norm terminate_on_nan
    truncated_bptt_steps replace_sampler_ddp prepare_data_per_node reload_dataloaders_every_epoch
    flush_logs_every_n_steps progress_bar_refresh_rate weights_summary weights_save_path log_gpu_memory
    resume_from_checkpoint checkpoint_callback distributed_backend num_processes amp_level automatic_optimization
    move_metrics_to_cpu process_position enable_pl_optimizer tpu_cores
"""
# The arguments of Composer 0.32's Trainer. Its pin on torch keeps it out of this environment.
COMPOSER = """
    model train_dataloader train_dataloader_label train_subset_num_batches spin_dataloaders max_duration algorithms
    algorithm_passes optimizers schedulers scale_schedule_ratio step_schedulers_every_batch eval_dataloader
    eval_interval eval_subset_num_batches callbacks loggers run_name progress_bar log_to_console console_stream
    console_log_interval log_traces auto_log_hparams load_path load_object_store load_weights_only
    load_strict_model_weights load_progress_bar load_ignore_keys load_exclude_algorithms save_folder save_filename
    save_latest_filename save_overwrite save_interval save_weights_only save_ignore_keys save_num_checkpoints_to_keep
    save_metrics autoresume parallelism_config device precision precision_config device_train_microbatch_size
    accumulate_train_batch_on_tokens seed deterministic_mode dist_timeout ddp_sync_strategy profiler python_log_level
    compile_config
"""


def theirs(anchor="", header="Their"):
    return {re.match(r"\w+", span)[0] for first, *_ in rows(section(PAGE, anchor), header) for span in spans(first)}


def members(library, file, *classes):
    """Read from the source, since importing the library takes many seconds."""
    if (spec := find_spec(library)) is None:
        pytest.skip(f"needs {library}")
    tree = ast.parse((Path(spec.origin).parent / file).read_text())
    return [member for node in tree.body if getattr(node, "name", None) in classes for member in node.body]


def methods(file, *classes):
    functions = [each for each in members("lightning", f"pytorch/{file}", *classes) if type(each) is ast.FunctionDef]
    properties = {each.name for each in functions if "property" in map(ast.unparse, each.decorator_list)}
    return {each.name for each in functions if not each.name.startswith("_")} - properties


def test_every_argument_of_lightnings_trainer_has_a_row():
    trainer = members("lightning", "pytorch/trainer/trainer.py", "Trainer")
    constructor = next(each for each in trainer if getattr(each, "name", None) == "__init__")
    arguments = {each.arg for each in constructor.args.kwonlyargs}
    assert theirs("trainer", "Their key") == arguments | {"ckpt_path", "seed_everything", "Timer"}


def test_every_method_of_lightnings_modules_has_a_row():
    hooks = methods("core/hooks.py", "ModelHooks", "DataHooks", "CheckpointHooks")
    hooks |= methods("core/mixins/hparams_mixin.py", "HyperparametersMixin")
    modules = methods("core/module.py", "LightningModule") | methods("core/datamodule.py", "LightningDataModule")
    assert theirs("lightningmodule") | theirs("lightningdatamodule") == hooks | modules


def test_the_older_and_composers_arguments_have_rows():
    assert set(LIGHTNING_1.split()) - theirs("arguments-of-1x") == set()
    assert set(COMPOSER.split()) - theirs("composer") == set()


def test_hugging_faces_names_are_its_own():
    fields = members("transformers", "training_args.py", "TrainingArguments")
    real = {each.target.id for each in fields if isinstance(each, ast.AnnAssign)}
    older_or_of_its_scripts = {"warmup_ratio", "evaluation_strategy", "model_name_or_path"}
    assert theirs("hugging-face") - real <= older_or_of_its_scripts


def test_the_key_tables_are_up_to_date():
    text = make_migration_tables.PAGE.read_text(encoding="utf-8")
    assert make_migration_tables.updated(text) == text, "Run `make reference`."
    assert text.count("| Their key |") == len(TABLES)


def test_the_message_is_shown_as_it_is_printed():
    (block,) = manual.blocks(PAGE, "console")
    command, _, message = block.partition("\n")
    assert refused(*shlex.split(command)[2:]) == message


@pytest.mark.slow
def test_every_spelling_of_ours_is_a_valid_job():
    cells = [cell for first, *rest in rows(manual.prose(PAGE)) for cell in rest]
    jobs = {span for cell in cells for span in spans(cell) if re.match(r"'?\+?[\w.]+=", span)}
    library = CachingLibrary()
    for job in sorted(jobs):
        composed = compose(shlex.split(job), library)
        if job == "data=torch_dataset":
            composed.config["data"]["train"] = {"_target_": "torch.utils.data.TensorDataset"}
        validate(composed.config, composed.invented)
    assert len(jobs) > 100
