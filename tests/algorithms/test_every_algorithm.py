"""What must hold for each algorithm, alone and in a stack."""

import inspect
import json
import re
import signal
from pathlib import Path

import pytest
import torch
import yaml

import trainctl.algorithms
from tests.algorithms.cases import CASES, JOBS, NORMED, PICTURES, POINTS, RESNET, STACK, TOKENS, WORDS, tuned, use
from tests.support import runs, toys
from tests.support.commands import cli, job, refused, sabotage
from tests.support.fake_cuda import fake_fit
from tests.support.graphs import record_graphs
from tests.support.meta import meta_steps
from trainctl.config.build import build_entries
from trainctl.config.compose import compose

ROOT = Path(__file__).parents[2]


def test_every_bundled_algorithm_has_a_case_and_the_constructors_defaults():
    bundled = {path.stem for path in (ROOT / "configs" / "algorithm").glob("*.yaml")}
    assert bundled == set(JOBS)
    for name in bundled:
        settings = yaml.safe_load((ROOT / "configs" / "algorithm" / f"{name}.yaml").read_text())
        kind = getattr(trainctl.algorithms, settings.pop("_target_").rpartition(".")[2])
        parameters = inspect.signature(kind).parameters
        assert settings == {key: "???" if it.default is it.empty else it.default for key, it in parameters.items()}


@pytest.fixture(autouse=True)
def teacher(request, project):
    if request.node.name.endswith("[distillation]"):
        cli("fit", *POINTS, "seed=1", "output_dir=teacher")


@pytest.fixture(scope="module")
def plain_losses():
    """Of each job without algorithms, which several cases share."""
    return {}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_resumes_bit_for_bit_and_is_scored_from_its_checkpoint(name, plain_losses):
    cli("fit", *CASES[name], "output_dir=whole")
    cli("fit", *CASES[name], *sabotage("SIGTERM", 8), "output_dir=parts", status=128 + signal.SIGTERM)
    assert runs.summary("parts")["step"] == 8
    cli("resume", "parts")
    runs.assert_same_ending("parts", "whole")

    scores, step = json.loads(cli("eval", "whole", "--json").out), runs.summary("whole")["best"]["step"]
    assert scores["val/loss"] == pytest.approx(runs.column("whole", "val/loss")[step], abs=1e-5)

    if (plain := tuple(JOBS.get(name, RESNET))) not in plain_losses:
        cli("fit", *plain, "output_dir=plain")
        plain_losses[plain] = runs.column("plain", "val/loss")
    changed = plain_losses[plain] != runs.column("whole", "val/loss")
    assert changed == (name != "channels_last")  # the plain job has that layout too


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_its_steps_never_read_from_the_device(name):
    if JOBS.get(name) in (WORDS, NORMED):  # the meta device has no autocast, and transformers reads from it at start
        assert not fake_fit(*CASES[name]).waits
        return
    # The earlier times bring each algorithm's work into the few steps that the stack can afford on this slow device.
    early = [
        "algorithm.selective_backprop.start=0ba",
        "algorithm.swa.swa_start=0ba",
        "algorithm.swa.update_interval=1ba",
    ]
    steps = 2 if name == "stack" else 4 if JOBS[name] is RESNET else 12
    state = meta_steps([*CASES[name], *(early if name == "stack" else [])], steps)
    assert {step for step, *_ in state.task.averages.entries()} == set(range(1, steps + 1))
    assert all(total.is_meta for _, _, total, _ in state.task.averages.entries())


def test_the_manuals_example_runs(project):
    manual = (ROOT / "docs" / "guides" / "custom-algorithms.md").read_text()
    for name, text in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", manual, re.DOTALL):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    cli("fit", *POINTS, *use("input_noise", amount=0.2), "output_dir=noisy")
    cli("fit", *POINTS, "output_dir=plain")
    assert runs.column("noisy", "train/loss") != runs.column("plain", "train/loss")


@pytest.mark.slow
def test_the_typed_order_does_not_matter():
    cli("fit", *RESNET, *tuned(*STACK), "output_dir=forwards")
    cli("fit", *RESNET, *tuned(*reversed(STACK)), "output_dir=backwards")
    runs.assert_same_ending("forwards", "backwards")


@pytest.mark.slow
def test_microbatches_do_not_change_what_the_algorithms_do():
    free = ["augmix", "weight_standardization"]
    free += ["randaugment", "progressive_resizing", "colout", "cutout", "selective_backprop", "mixup", "cutmix"]
    stack = [*PICTURES, *tuned(*free, "label_smoothing", "sam", "swa", "ema")]
    cli("fit", *stack, "output_dir=whole")
    cli("fit", *stack, "microbatch_size=5", "output_dir=parts")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_the_stack_trains_in_mixed_precision(precision):
    cli("fit", *CASES["stack"], f"precision={precision}", "output_dir=run")
    assert runs.summary("run")["status"] == "finished"


@pytest.mark.parametrize("name", ["selective_backprop", "seq_length_warmup", "progressive_resizing"])
def test_the_cheaper_steps_of_a_run_against_the_clock_are_known_to_the_time_estimate(name):
    timed = ["max_duration=1hr", *(["algorithm.selective_backprop.start=0dur"] if name == "selective_backprop" else [])]
    state = meta_steps([*CASES[name], *timed], steps=0)
    (algorithm,) = build_entries(compose([*CASES[name], *timed]).config, "algorithm", trainctl.Algorithm).values()
    algorithm.start(state)
    assert algorithm.cost(0.0) < algorithm.cost(0.95) == 1


@pytest.mark.slow
def test_an_export_has_the_surgery_and_the_average():
    surgery = tuned("blurpool", "squeeze_excite", "stochastic_depth", "ghost_batchnorm", "multi_sample_dropout", "ema")
    cli("fit", *RESNET, *surgery, "output_dir=run")
    cli("export", "run", "--format", "pt2", "--output", "model.pt2")
    inputs, labels = toys.pictures(21, seed=1).tensors
    loss = torch.nn.functional.cross_entropy(torch.export.load("model.pt2").module()(inputs), labels)
    assert loss.item() == pytest.approx(runs.column("run", "val/loss")[runs.summary("run")["best"]["step"]], abs=1e-5)


@pytest.mark.slow
def test_a_compiled_model_trains_the_same_and_is_not_compiled_anew_in_each_step(monkeypatch):
    graphs = record_graphs(monkeypatch)
    hooked = tuned("blurpool", "squeeze_excite", "stochastic_depth", "ghost_batchnorm", "multi_sample_dropout")
    stack = [*RESNET, *hooked, "algorithm.stochastic_depth.stochastic_method=sample", "data.train.size=32"]
    cli("fit", *stack, "compile=true", "output_dir=compiled")
    cli("fit", *stack, "output_dir=eager")
    runs.assert_close(runs.tensors("compiled"), runs.tensors("eager"), 1e-5)
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_fast_dev_run_is_not_refused_for_being_short():
    assert cli("fit", *CASES["stack"], "debug.fast_dev_run=true").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_on_the_quickstart_it_works_or_says_what_to_change(name):
    advice = {
        "squeeze_excite": "algorithm.squeeze_excite.min_channels=32",
        "stochastic_depth": "model=resnet20",
        "seq_length_warmup": "needs token ids",
        "distillation": "'algorithm.distillation.teacher' is required",
        "alibi": "no position embeddings",
        "factorize": "algorithm.factorize.min_channels=",
        "gated_linear_units": "no ungated feed-forward block",
        "low_precision_groupnorm": "no GroupNorm",
        "low_precision_layernorm": "no LayerNorm",
    }
    short = ["debug.limit_train_batches=4", "debug.limit_val_batches=1", "eval_interval=null", "accelerator=cpu"]
    result = cli("fit", *use(name), *short, status=2 if name in advice else 0)
    assert advice.get(name, "") in result.err


OWN_CODE = """
import toys
from torch import nn
def fixed():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
def positions():
    return nn.Sequential(nn.Embedding(5, 5), nn.Flatten(), nn.Linear(35, 35), nn.Unflatten(1, (5, 7)))
def headless():
    return nn.Sequential(nn.Conv2d(3, 3, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
class Viewing(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.Linear(4 * 14 * 14, 3))
    def forward(self, images):
        return self[1](self[0](images).view(len(images), -1))
class Stepping(toys.Tokens):
    def train_step(self, step, batch):
        step.optimize(batch)
class Carrying(toys.Tokens):
    def get_extra_state(self):
        return 0
def by_index(logits, labels):
    return -logits.log_softmax(1).gather(1, labels[:, None]).mean()
"""
FIXED = [*PICTURES, "model._target_=own.fixed"]
HEADLESS = [*PICTURES, "model._target_=own.headless"]
REFUSALS = [
    ([*TOKENS, *use("alibi")], "no position embeddings"),
    ([*WORDS, *use("alibi", train_sequence_length_scaling=0.25)], "fewer than 2 of a sequence's 7"),
    ([*POINTS, *use("augmix")], "augmix needs images"),
    ([*PICTURES, *use("augmix")], "algorithm.augmix.mean"),
    ([*PICTURES, *use("augmix", depth=0)], "algorithm.augmix.depth"),
    ([*RESNET, *use("factorize")], "algorithm.factorize.min_channels=32"),
    ([*POINTS, *use("factorize", min_features=1, latent_features=4)], "nothing to shrink"),
    ([*FIXED, *use("factorize", min_features=1)], "outside the head"),
    ([*POINTS, *use("gated_linear_units")], "no ungated feed-forward block"),
    ([*WORDS, "+model.kind=llama", *use("gated_linear_units")], "gated already"),
    ([*PICTURES, *use("gyro_dropout")], "no nn.Dropout"),
    ([*POINTS, *use("gyro_dropout")], "algorithm.gyro_dropout.p=0.5"),
    ([*POINTS, *use("gyro_dropout", sigma=10)], "multiple of 'tau'"),
    ([*POINTS, *use("low_precision_groupnorm")], "no GroupNorm"),
    ([*POINTS, *use("low_precision_layernorm")], "no LayerNorm"),
    ([*NORMED, *use("low_precision_layernorm"), "precision=fp32"], "changes nothing in fp32"),
    ([*POINTS, *use("weight_standardization")], "no plain convolution"),
    ([*PICTURES, *use("weight_standardization", n_last_layers_ignore=1)], "below 1"),
    ([*POINTS, *use("mixup"), "batch_size=1"], "at least two samples"),
    ([*TOKENS, *use("selective_backprop"), "task._target_=own.Stepping"], "a train_step of its own"),
    ([*TOKENS, *use("multi_sample_dropout"), "task._target_=own.Stepping"], "a train_step of its own"),
    ([*TOKENS, *use("selective_backprop"), "task._target_=own.Carrying"], "carries state"),
    ([*TOKENS, *use("seq_length_warmup"), "task._target_=own.Carrying"], "carries state"),
    ([*TOKENS, *use("mixup")], "not token ids"),
    ([*POINTS, *use("mixup"), "task.loss._target_=torch.nn.NLLLoss"], "takes probabilities"),
    (
        [*POINTS, *use("label_smoothing"), "task.loss._target_=own.by_index", "+task.loss._partial_=true"],
        "probabilities",
    ),
    ([*TOKENS, *use("label_smoothing"), "task._target_=toys.Tokens"], "needs a classification"),
    *(
        (
            [*POINTS, *use(name)],
            f"{name} needs images, as floats [channels, height, width], but an input is float32 [6]",
        )
        for name in ("cutmix", "cutout", "colout", "randaugment", "progressive_resizing")
    ),
    ([*FIXED, *use("colout")], "takes 13x13 images"),
    ([*FIXED, *use("progressive_resizing")], "takes 8x8 images"),
    ([*PICTURES, *use("progressive_resizing", initial_scale=0.9)], "as they are"),
    ([*PICTURES, *use("progressive_resizing", delay_fraction=0.9)], "more than 1"),
    ([*PICTURES, *use("cutout", length=0.1)], "hide nothing"),
    ([*PICTURES, *use("randaugment")], "algorithm.randaugment.mean"),
    ([*PICTURES, *use("randaugment", mean="[0,0]", std=1)], "each of 3 channels"),
    ([*PICTURES, *use("blurpool")], "nothing to replace"),
    ([*HEADLESS, *use("blurpool")], "algorithm.blurpool.min_channels=3"),
    ([*POINTS, *use("squeeze_excite")], "has none"),
    ([*RESNET, *use("squeeze_excite")], "min_channels=32"),
    ([*PICTURES, *use("stochastic_depth")], "no residual block"),
    ([*POINTS, *use("whitening")], "first 2-D convolution"),
    ([*PICTURES, *use("whitening", bias_duration="9tok")], "whitening.bias_duration"),
    ([*POINTS, *use("identity_init")], "larger than 1x1"),
    ([*POINTS, *use("ghost_batchnorm")], "no BatchNorm"),
    ([*RESNET, *use("ghost_batchnorm")], "would not split a batch of 16"),
    ([*POINTS, *use("channels_last")], "has none"),
    ([*PICTURES, *use("channels_last"), "channels_last=false"], "contradicts"),
    ([*PICTURES, *use("channels_last"), "model._target_=own.Viewing"], "use .reshape()"),
    ([*POINTS, *use("ema", ema_start="5ep")], "nothing to average"),
    ([*POINTS, *use("ema", half_life="100tok")], "counts no tokens"),
    ([*POINTS, *use("ema", half_life=100)], "needs a unit"),
    ([*POINTS, *use("ema", update_interval="0ba")], "must be longer"),
    ([*job(), *use("swa")], "at least two snapshots"),
    ([*POINTS, *use("swa", swa_end="9ep")], "never reaches"),
    ([*RESNET, *use("swa", swa_end="1dur")], "refresh the BatchNorm"),
    ([*POINTS, *use("swa", swa_lr=0.1)], "schedule_swa_lr=true"),
    ([*POINTS, *use("sam", interval=13)], "only 12 steps"),
    ([*job(), *use("layer_freezing")], "would freeze nothing"),
    ([*FIXED, *use("layer_freezing")], "two trainable layers"),
    ([*POINTS, *use("selective_backprop", start="0.9dur", end="0.5dur")], "holds no step"),
    ([*POINTS, *use("selective_backprop", scale_factor=0.5)], "needs images"),
    ([*FIXED, *use("selective_backprop", scale_factor=0.5)], "takes smaller images"),
    ([*POINTS, *use("selective_backprop", interrupt=1)], "exempts every step"),
    ([*POINTS, *use("seq_length_warmup")], "needs token ids"),
    ([*TOKENS, *use("seq_length_warmup")], "sequences have 7 tokens"),
    ([*CASES["seq_length_warmup"], "model._target_=own.positions"], "sequences of 2 tokens"),
    ([*CASES["seq_length_warmup"], "task._target_=toys.Tokens", "max_duration=500tok"], "cuts off"),
    ([*HEADLESS, *use("multi_sample_dropout")], "no Linear layer"),
    ([*RESNET, *use("multi_sample_dropout", head="fcc")], "Did you mean 'fc'"),
    ([*RESNET, *use("multi_sample_dropout", head="layer1.0.conv2")], "cannot repeat what follows"),
    ([*POINTS, *use("multi_sample_dropout", rate="[0.1,0.2]", samples=3)], "has 2 for 3"),
]


@pytest.mark.parametrize(("overrides", "words"), REFUSALS, ids=[words[:40] for _, words in REFUSALS])
def test_a_use_that_cannot_work_is_refused_at_the_start(project, overrides, words):
    (project / "own.py").write_text(OWN_CODE)
    message = refused("fit", *overrides, "output_dir=run")
    assert words in message
    assert "Traceback" not in message
    assert not Path("run", "metrics.csv").exists()
