"""A value means the same in a file as on the command line, and no key is accepted and ignored."""

from pathlib import Path

import pytest
import yaml

from tests.support.commands import cli, job, refused, sabotage
from trainctl.config import overrides
from trainctl.config.compose import compose
from trainctl.config.yaml_file import read_yaml

VALUES = "032 0 -7 1_000 0x1F 0o17 1e-4 1E3 .5 5. 1.10 inf no Yes on off y TRUE null 12:30 2024-01-31 1.2.3 08"


@pytest.mark.parametrize("text", VALUES.split())
def test_a_plain_value(text):
    Path("file.yaml").write_text(f"key: {text}\n")
    found, typed = read_yaml(Path("file.yaml"))[0]["key"], overrides.parse(f"key={text}").value
    assert (found, type(found)) == (typed, type(typed))


def test_leading_zeros_are_decimal_and_no_is_false_only_where_a_switch_is_wanted():
    keys = "name: 1.10\nbatch_size: 032\nloader: {shuffle: no}\ntask: {class_weights: {yes: 5, no: 1}}\n"
    Path("mine.yaml").write_text(keys)
    classes, switch = "data.classes=[no,yes,maybe]", "model.batchnorm=off"
    cli(
        "fit",
        "+recipe=mine.yaml",
        *(each for each in job() if "batch_size" not in each),
        classes,
        switch,
        "output_dir=run",
    )
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["name"], config["batch_size"], config["loader"]["shuffle"]) == ("1.10", 32, False)
    assert (config["task"]["class_weights"], config["model"]["batchnorm"]) == ({"yes": 5, "no": 1}, False)


@pytest.mark.parametrize("reference", ["${{model.a{}}}", "${{.a{}}}", "${{oc.select:model.a{}}}"])
def test_interpolations_that_multiply_are_refused(reference):
    lines = [f'  a{level + 1}: "{reference.format(level) * 10}"' for level in range(10)]
    Path("mine.yaml").write_text("\n".join(["model:", "  a0: x", *lines]))
    assert "10,000 interpolations" in refused("check", "+recipe=mine.yaml")


def test_deep_nesting_is_named():
    Path("mine.yaml").write_text("model: " + "{a: " * 150 + "1" + "}" * 150)
    assert "32 levels" in refused("check", "+recipe=mine.yaml")


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        ("model=hf_causal_lm model.lora.alpha=32", "model.lora.rank"),
        ("model=hf_causal_lm model.lora={modules:[q_proj]}", "model.lora.rank"),
        ("grad_clip.type=value", "grad_clip.threshold"),
        ("data.augment.padding=3", "data.augment.crop=true"),
        ("data=text_table data.folds=3", "data.fold"),
        ("data=text_table data.val=v.csv data.val_fraction=0.2", "without data.val"),
        ("data.split_seed=1", "a hold-out"),
        ("+algorithm=[swa] algorithm.swa.anneal_steps=2", "algorithm.swa.schedule_swa_lr=true"),
        ("data=image_text_table data.missing.type=text", "data.missing.ratio"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(arguments, needed):
    message = refused("check", *arguments.split())
    assert "would do nothing" in message and needed in message


def test_so_is_one_in_a_recipe_unless_its_switch_is_turned_off_on_purpose():
    Path("mine.yaml").write_text("defaults:\n  - override /model: hf_causal_lm\nmodel: {lora: {alpha: 32}}\n")
    assert "model.lora.rank" in refused("check", "+recipe=mine.yaml")
    assert compose(["+recipe=mine.yaml", "model.lora.rank=null"]).config["model"]["lora"]["alpha"] == 32


def test_a_stored_run_is_judged_only_by_what_is_typed():
    cli(
        "fit",
        *job(),
        "grad_clip.type=value",
        "grad_clip.threshold=null",
        *sabotage("SIGTERM", 2),
        "output_dir=run",
        status=143,
    )
    assert "would do nothing" in refused("resume", "run", "grad_clip.type=adaptive")
    assert "finished" in cli("resume", "run").out


def test_a_dtype_for_the_weights_is_refused(project):
    pytest.importorskip("transformers")
    (project / "text.txt").write_text("abcdefgh" * 200)
    command = ["fit", "+recipe=gpt2_text", "data.train=text.txt", "data.tokenizer=characters", "model.name=gpt2"]
    assert "precision=amp_bf16" in refused(*command, "model.pretrained=false", "model.options.dtype=bfloat16")
