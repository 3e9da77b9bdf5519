"""What Lightning, Composer, Hugging Face's trainer and ordinary scripts call things. docs/migrating.md has each."""

from typing import Any, NamedTuple

from trainctl.config.foreign import values
from trainctl.config.foreign.values import Carry, always, among, entries, limit, span, switch, wall_clock


class Rule(NamedTuple):
    ours: str | Carry | None
    """Our key for the same value, a way to carry the value over, or None where only the note can help."""
    example: Any = True
    """A value of theirs, to show when the user's cannot be carried over."""
    note: str = ""


def _no(note: str) -> Rule:
    return Rule(None, note=note)


def _idle(note: str) -> Rule:
    return Rule(always({}), note=note)


_GLOBAL = "batch_size is the total over all devices."
_PASS = "batch_size is the whole step over all devices, and microbatch_size is one pass on one device."
_ONE_LENGTH = "A run has one length, in one unit."
_PRECISIONS = {
    "16|16-mixed|fp16|amp|amp_fp16": "amp_fp16",
    "bf16|bf16-mixed|amp_bf16": "amp_bf16",
    "32|32-true|fp32": "fp32",
}
_STRATEGIES = {
    ".*find_unused_parameters_true": {"strategy": "ddp", "distributed.find_unused_parameters": True},
    "(fsdp|deepspeed|ddp_sharded|ddp_fully_sharded).*": "fsdp",
    "ddp.*|dp|horovod": "ddp",
}
_SCHEDULERS = {
    "linear": "linear",
    "cosine|cosine_with_min_lr": "cosine",
    "cosine_with_restarts": "warm_restarts",
    "polynomial": "polynomial",
    "constant|constant_with_warmup": "constant",
    "reduce_lr_on_plateau": "plateau",
}

# Each entry's key holds the names that share its rule.
_KEYS = {
    # Length
    "max_epochs num_train_epochs epochs num_epochs n_epochs": Rule(span("max_duration", "ep"), 10),
    "max_steps": Rule(span("max_duration", "ba", unset=-1), 500, _ONE_LENGTH),
    "max_time": Rule(wall_clock("max_duration"), "00:02:00:00", _ONE_LENGTH),
    "min_epochs": Rule(span("min_duration", "ep", unset=0), 2),
    "min_steps": Rule(span("min_duration", "ba", unset=0), 100),
    "scale_schedule_ratio": _no("Change max_duration: schedules in dur stretch with it."),
    # Batches, data and the model
    " ".join(values.PASSES): Rule(values.accumulation, 4, _PASS),
    "per_device_train_batch_size": Rule(values.per_device, 8, _PASS),
    "device_train_microbatch_size": Rule("microbatch_size", 16),
    "per_device_eval_batch_size": Rule("eval_batch_size", 32),
    "auto_find_batch_size": Rule(switch({"microbatch_size": "auto"})),
    "auto_scale_batch_size": Rule(switch({"microbatch_size": "auto"}), True, "It finds the pass, not the batch."),
    "num_workers dataloader_num_workers": Rule("loader.num_workers", 4),
    "pin_memory dataloader_pin_memory": Rule("loader.pin_memory"),
    "drop_last dataloader_drop_last": Rule("loader.drop_last"),
    "use_distributed_sampler replace_sampler_ddp": _idle("Every dataset is sharded over the ranks."),
    "reload_dataloaders_every_n_epochs reload_dataloaders_every_epoch": _no("Override DataModule.refresh(epoch)."),
    "prepare_data_per_node": _idle("DataModule.prepare always runs once per node."),
    "spin_dataloaders ignore_data_skip": _idle("A resume goes straight to its place in a dataset."),
    "truncated_bptt_steps": _no("See +recipe=char_lstm, where it is data.sequence_length."),
    "data_dir data_path data_root train_file": _no("Choose a kind of data, as in data=image_folder data.root=DIR."),
    "model_name_or_path": _no("Choose a kind of model, as in model=hf_classifier model.name=NAME."),
    "config config_name experiment": _no("A file of settings is a recipe: +recipe=NAME or +recipe=FILE.yaml."),
    # Optimization
    "lr learning_rate": Rule("optimizer.lr", 0.001),
    "weight_decay": Rule("optimizer.weight_decay", 0.01),
    "adam_epsilon": Rule("optimizer.eps", 1e-6),
    "adam_beta1 adam_beta2": Rule(values.betas, 0.9),
    "optim": Rule(among("optimizer", {"adamw.*": "adamw", "adam": "adam", "sgd": "sgd"}), "adamw_torch"),
    "lr_scheduler_type lr_scheduler": Rule(among("scheduler", _SCHEDULERS), "linear"),
    "warmup_steps": Rule(span("scheduler.warmup", "ba"), 100),
    "warmup_ratio": Rule(span("scheduler.warmup", "dur"), 0.1),
    "warmup_epochs t_warmup": Rule(span("scheduler.warmup", "ep"), 1),
    "step_schedulers_every_batch": _idle("Schedules move with every step."),
    "gradient_clip_val max_grad_norm grad_clip_norm": Rule(limit("grad_clip.threshold"), 1),
    "gradient_clip_algorithm": Rule("grad_clip.type", "value"),
    "label_smoothing_factor label_smoothing": Rule(values.smoothing, 0.1),
    "algorithm_passes": _no("Algorithms run in the order of their rank, which a subclass can change."),
    "stochastic_weight_avg": Rule(switch({"+algorithm": ["swa"]})),
    "auto_lr_find": _no("Run `trainctl find-lr` with the job's overrides."),
    "automatic_optimization": _no("For updates of your own, override Task.train_step."),
    "terminate_on_nan": _idle("A non-finite loss always ends the run, unless on_nonfinite=skip."),
    "accumulate_train_batch_on_tokens average_tokens_across_devices": _idle(
        "The loss is always divided by the whole step's count."
    ),
    # Hardware
    "gpus num_gpus nproc_per_node": Rule(values.gpus, 2, _GLOBAL),
    "num_processes": Rule(lambda value, job: {"accelerator": "cpu", "devices": value}, 2, _GLOBAL),
    "auto_select_gpus": Rule(switch({"devices": "auto"}), True, "That takes every free GPU."),
    "device": Rule(values.device, "gpu"),
    "use_cpu no_cuda": Rule(switch({"accelerator": "cpu"})),
    "tpu_cores ipus": _no("Only CPUs, CUDA and Apple's MPS are supported."),
    "distributed_backend": Rule(among("strategy", _STRATEGIES), "ddp"),
    "fsdp fsdp_config": Rule(switch({"strategy": "fsdp"})),
    "parallelism_config": Rule(switch({"strategy": "fsdp"}), True, "There is no tensor or pipeline parallelism."),
    "deepspeed deepspeed_config": Rule(
        switch({"strategy": "fsdp"}), True, "It shards as ZeRO-3 does, with no offload."
    ),
    "sync_batchnorm": Rule("distributed.sync_batchnorm"),
    "ddp_find_unused_parameters find_unused_parameters": Rule("distributed.find_unused_parameters"),
    "dist_timeout ddp_timeout": Rule(span("distributed.timeout", "sec"), 600),
    "ddp_sync_strategy": _idle("DDP exchanges gradients once per step."),
    "gradient_checkpointing activation_checkpointing": Rule("distributed.activation_checkpointing"),
    "fp16 amp": Rule(switch({"precision": "amp_fp16"})),
    "bf16": Rule(switch({"precision": "amp_bf16"})),
    "amp_backend amp_level precision_config": _no("Mixed precision is torch's own: see the key precision."),
    "benchmark": Rule("cudnn_benchmark"),
    "deterministic_mode full_determinism": Rule("deterministic"),
    "seed_everything": Rule("seed", 42),
    "torch_compile": Rule("compile"),
    "compile_config": Rule(values.compiled, {}),
    "plugins": _no("The keys precision, strategy, distributed.comm_hook and checkpoint.dir cover the usual ones."),
    # Evaluation and debugging
    "val_check_interval": Rule(values.check_interval, 0.25),
    "check_val_every_n_epoch": Rule(span("eval_interval", "ep"), 2),
    "eval_steps": Rule(span("eval_interval", "ba"), 500),
    "eval_strategy evaluation_strategy": Rule(values.strategy("eval_interval", "eval_steps"), "epoch"),
    "limit_train_batches": Rule("debug.limit_train_batches", 0.1),
    "limit_val_batches": Rule("debug.limit_val_batches", 10),
    "limit_test_batches": Rule("debug.limit_test_batches", 10),
    "train_subset_num_batches": Rule(limit("debug.limit_train_batches"), 10),
    "eval_subset_num_batches": Rule(limit("debug.limit_val_batches"), 10),
    "limit_predict_batches": _no("`trainctl predict` reads just the inputs that you name."),
    "overfit_batches": Rule(limit("debug.overfit_batches"), 2),
    "num_sanity_val_steps": Rule("debug.sanity_batches", 2),
    "fast_dev_run": Rule(switch({"debug.fast_dev_run": True})),
    "detect_anomaly": Rule("debug.detect_anomaly"),
    "early_stopping": Rule(switch({"+callback": ["early_stopping"]})),
    "inference_mode": _idle("Evaluation runs under torch.no_grad."),
    "barebones": Rule(switch({"logger": [], "display": "none", "checkpoint.interval": None})),
    # Logging
    "log_every_n_steps logging_steps console_log_interval": Rule(span("log_interval", "ba"), 50),
    "enable_progress_bar progress_bar progress_bar_refresh_rate": Rule(switch({}, {"display": "none"}), False),
    "log_to_console disable_tqdm": Rule(switch({"display": "plain"})),
    "run_name": Rule("name", "first"),
    "report_to": Rule(entries("logger", ("tensorboard", "wandb")), "wandb"),
    "enable_model_summary weights_summary": Rule(switch({"+callback": ["model_summary"]})),
    "profiler": Rule(switch({"+callback": ["profiler"]}), "simple"),
    "log_gpu_memory": Rule(switch({"+callback": ["gpu_memory"]}), "all"),
    "track_grad_norm": Rule(values.grad_norm, 2),
    "console_stream python_log_level log_level log_traces": _no("Messages go to stderr and to the run's train.log."),
    "train_dataloader_label": _no("Training values are always logged as train/NAME."),
    "flush_logs_every_n_steps": _idle("Logs are flushed before every checkpoint."),
    "enable_autolog_hparams auto_log_hparams": _idle("The whole config is always recorded."),
    "move_metrics_to_cpu process_position enable_pl_optimizer": _idle("It tunes a part that only Lightning has."),
    # Checkpoints
    "default_root_dir": Rule("output_dir", "runs/first", "That is one run's own folder."),
    "save_folder weights_save_path dirpath": Rule("checkpoint.dir", "saves"),
    "save_interval every_n_epochs": Rule(span("checkpoint.interval", "ep"), 1),
    "save_steps every_n_train_steps": Rule(span("checkpoint.interval", "ba"), 500),
    "save_strategy": Rule(values.strategy("checkpoint.interval", "save_steps"), "epoch"),
    "save_total_limit save_num_checkpoints_to_keep": Rule(limit("checkpoint.keep"), 3),
    "save_top_k": Rule("checkpoint.top_k", 3),
    "save_weights_only save_only_model": Rule("checkpoint.weights_only"),
    "enable_checkpointing checkpoint_callback": Rule(
        switch({}, {"checkpoint.interval": None}), False, "The best and the last are always saved."
    ),
    "metric_for_best_model": Rule(values.metric, "eval_loss"),
    "greater_is_better": Rule(switch({"monitor.mode": "max"}, {"monitor.mode": "min"})),
    "load_best_model_at_end": _idle("The test split, eval, predict and export use the best checkpoint."),
    "ckpt_path resume_from_checkpoint load_path": _no(
        "`trainctl resume RUN` continues a run, and load_weights=PATH starts one from any trainer's weights."
    ),
    "load_weights_only load_strict_model_weights load_ignore_keys load_exclude_algorithms": _no(
        "load_weights=PATH starts a new run from weights alone, and load_weights.skip leaves some out."
    ),
    "load_object_store load_progress_bar": _no("`trainctl resume` takes a URL, with credentials from the environment."),
    "save_filename save_latest_filename save_overwrite save_ignore_keys save_metrics save_last": _no(
        "Checkpoints have fixed names and contents, and summary.json points to the last and the best."
    ),
    "autoresume": _no("The same command with the same output_dir continues its run."),
    "model_registry push_to_hub": _no("No model is uploaded. `trainctl export` writes the files."),
}
KEYS = {name: rule for names, rule in _KEYS.items() for name in names.split()}

VALUES = {
    "precision": Rule(among("precision", _PRECISIONS)),
    "accelerator": Rule(among("accelerator", values.ACCELERATORS | {"ddp.*|dp": {"strategy": "ddp"}})),
    "strategy": Rule(among("strategy", _STRATEGIES), note="There are two: ddp copies a model, fsdp shards it."),
    "devices": Rule(values.devices),
    "deterministic": Rule(among("deterministic", {"warn": True}), note="An operation that cannot repeat is an error."),
    "monitor": Rule(values.metric),
}
"""Keys of ours that take other values elsewhere. A rule applies only to a value that our key refuses."""
