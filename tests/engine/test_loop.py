"""What happens between steps: evaluating, logging, saving and stopping."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support import runs, toys
from tests.support.commands import SGD, callback, cli, job, refused, sabotage

TOKENS = [*job("sequences", "Tagger"), "task._target_=toys.Tokens"]


def fit(*overrides, status=0):
    return cli("fit", *overrides, "output_dir=run", status=status)


@pytest.mark.parametrize(("length", "steps"), [("2ep", 6), ("1.5ep", 5), ("4ba", 4), ("57sp", 5), ("1e1ba", 10)])
def test_run_length(length, steps):
    fit(*job(), f"max_duration={length}")
    assert runs.summary("run")["step"] == steps


def test_a_run_in_tokens_ends_with_the_step_that_reaches_them():
    fit(*TOKENS, "max_duration=200tok", "loader.shuffle=false")
    counts = [int((part != -100).sum()) for part in toys.sequences().tensors[1].split(16)] * 3
    assert runs.summary("run")["step"] == next(n for n in range(10) if sum(counts[:n]) >= 200)


def test_a_run_in_seconds_follows_its_schedule_to_the_end():
    fit(*job(), "max_duration=0.5sec", "scheduler=linear", "scheduler.warmup=2ba", "eval_interval=null")
    rates = list(runs.column("run", "lr").values())
    assert runs.summary("run")["seconds"] >= 0.5
    assert rates[:2] == [0, 0.0015]
    assert rates[2:] == sorted(rates[2:], reverse=True)


@pytest.mark.parametrize(("length", "evaluated"), [("6ba", [3, 6]), ("7ba", [3, 6, 7]), ("1ba", [1])])
def test_the_end_is_evaluated_and_saved_once(length, evaluated):
    fit(*job(), f"max_duration={length}", "checkpoint.interval=3ba", "checkpoint.keep=null", "log_interval=100ba")
    assert [step for step, tag, _ in runs.events("run") if tag == "val/loss"] == evaluated
    assert [row["step"] for row in runs.rows("run")] == evaluated
    assert runs.checkpoints("run") == [f"step-{step:06}" for step in evaluated]
    assert Path("run/train.log").read_text().count("Saved ") == len(evaluated)


def test_a_logged_loss_is_the_mean_over_the_samples_since_the_last_row():
    fit(*job(), "eval_interval=null")
    cli("fit", *job(), "eval_interval=null", "log_interval=3ba", "output_dir=coarse")
    each = runs.column("run", "train/loss")
    assert runs.column("coarse", "train/loss")[6] == pytest.approx((16 * each[4] + 16 * each[5] + 8 * each[6]) / 40)


@pytest.mark.parametrize("batch", [1, 4, 20, 100])
def test_metrics_cover_the_whole_split(batch):
    fit(*job(), f"eval_batch_size={batch}", "+model.batchnorm=true", "+model.dropout=0.5")
    model, (inputs, labels) = toys.mlp(batchnorm=True).eval(), toys.points(21, seed=1).tensors
    model.load_state_dict(runs.tensors("run"))
    metrics = runs.summary("run")["metrics"]
    assert metrics["val/accuracy"] == (model(inputs).argmax(1) == labels).sum().item() / 21
    assert metrics["val/loss"] == pytest.approx(F.cross_entropy(model(inputs), labels).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("extra", "steps"),
    [
        ([], 6),
        (["+model.batchnorm=true"], 4),
        (["+model.batchnorm=true", "loader.drop_last=false", "+algorithm=[mixup]"], 6),
        (["+model.batchnorm=true", "batch_size=33", "microbatch_size=16"], 2),
        (["+model.batchnorm=true", "microbatch_size=1"], 4),
        (["loader.drop_last=true"], 4),
    ],
)
def test_a_leftover_sample_breaks_nothing(extra, steps):
    fit(*job(train=33, val=17), *extra)
    assert runs.summary("run")["step"] == steps


def test_evaluating_more_often_changes_no_weight():
    rough = [*job("Noisy"), "+model.dropout=0.3", "+model.batchnorm=true"]
    fit(*rough)
    cli("fit", *rough, "eval_interval=1ba", "debug.sanity_batches=2", "output_dir=often")
    cli("fit", *rough, "seed=1", "output_dir=other")
    runs.assert_close(runs.tensors("often"), runs.tensors("run"))
    assert not torch.equal(runs.tensors("other")["0.weight"], runs.tensors("run")["0.weight"])


def test_without_validation_data_best_means_last():
    fit(*job(val=0))
    summary = runs.summary("run")
    assert summary["best"] is None
    assert summary["best_checkpoint"] == summary["last_checkpoint"] == "checkpoints/step-000006"


@pytest.mark.parametrize(("metric", "pick"), [("val/loss", min), ("val/accuracy", max), ("train/loss", min)])
def test_best_follows_the_monitor(metric, pick):
    fit(*job(), *SGD, "optimizer.lr=2", "eval_interval=1ba", f"monitor.metric={metric}")
    values, best = runs.column("run", metric), runs.summary("run")["best"]
    assert best["step"] == pick(values, key=values.get)
    assert runs.summary("run")["best_checkpoint"] == f"checkpoints/step-{best['step']:06}"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["monitor.metric=val/acc"], "Did you mean 'val/accuracy'"),
        (["monitor.metric=val/loss", "data.val=null"], "no validation data"),
        (["max_duration=100tok"], "counts no tokens"),
        (["scheduler.warmup=10tok"], "'scheduler.warmup' is 10tok"),
        (["+model.outputs=2", "data.classes=[a,b,c]"], "2 outputs, but the data has 3 classes"),
        (["loader.drop_last=true", "batch_size=64"], "leaves nothing"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(extra, message):
    assert message in refused("fit", *job(val=0 if "data.val=null" in extra else 21), *extra, "output_dir=run")
    assert not Path("run").exists()


@pytest.mark.parametrize("deferred", [False, True], ids=["read every step", "read at a log point, as on a GPU"])
def test_a_nan_stops_the_run_with_its_step(monkeypatch, deferred):
    if deferred:
        monkeypatch.setattr("trainctl.engine.recorder.MetricsRecorder.after_step", lambda self: None)
    poison = sabotage("nan", 3, hook="on_gradients")
    result = fit(*job(), "max_duration=4ep", "log_interval=50ba", *poison, status=1)
    assert "The loss is nan at step 5" in result.err
    assert "Traceback" not in result.err
    assert runs.summary("run")["status"] == "failed"
    assert runs.checkpoints("run") == ["step-000003"]


def test_weights_that_the_last_step_ruined_are_not_saved():
    result = fit(*job(val=0), *sabotage("nan", 5, hook="on_gradients"), status=1)
    assert "not finite after step 6" in result.err
    assert runs.checkpoints("run") == []


CRAMPED = """
import torch, toys
class Cramped(torch.nn.Sequential):
    def __init__(self, most):
        super().__init__(*toys.mlp(batchnorm=True, dropout=0.2))
        self.most = most
    def forward(self, inputs):
        outputs = super().forward(inputs)
        if len(inputs) > self.most:
            torch.empty(1 << 50)  # the allocator's own error, after BatchNorm has counted the pass
        return outputs
"""


def test_auto_halves_the_microbatch_and_leaves_no_trace_of_the_failed_passes(project):
    (project / "cramped.py").write_text(CRAMPED)
    cramped = [*job(model=None), "model._target_=cramped.Cramped", "model.most=5", "task.train_metrics=true"]
    result = fit(*cramped, "microbatch_size=auto")
    assert "microbatch_size=8" in result.err
    assert "microbatch_size=4" in result.err
    cli("fit", *cramped, "microbatch_size=4", "output_dir=fixed")
    runs.assert_same_ending("run", "fixed")
    assert "try microbatch_size=auto" in cli("fit", *cramped, status=1).err


def test_a_model_that_calls_view_runs_without_channels_last(project):
    (project / "lenet.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.conv, self.head = torch.nn.Conv2d(3, 2, 3), torch.nn.LazyLinear(3)\n"
        "    def forward(self, x):\n"
        "        return self.head(self.conv(x).view(len(x), -1))\n"
    )
    assert "without the faster channels-last" in fit(*job("pictures", None), "model._target_=lenet.Net").err
    assert runs.tensors("run")["head.weight"].shape == (3, 2 * 14 * 14)


def test_the_tuned_path_is_the_default(project):
    (project / "probe.py").write_text(
        "import torch, trainctl\n"
        "class Probe(trainctl.Callback):\n"
        "    def on_step_end(self, state):\n"
        "        weight, group = state.model.features[4].weight, state.optimizers[''].param_groups[0]\n"
        "        print(weight.is_contiguous(memory_format=torch.channels_last), group['fused'],\n"
        "              torch.are_deterministic_algorithms_enabled())\n"
    )
    probe = ["max_duration=1ba", "debug.limit_val_batches=1", "accelerator=cpu", *callback("probe", "probe.Probe")]
    assert cli("fit", *probe).out.startswith("True True False")
    assert cli("fit", *probe, "channels_last=false", "+optimizer.fused=false", "deterministic=true").out.startswith(
        "False False True"
    )
    assert not torch.are_deterministic_algorithms_enabled()


def test_debugging_limits():
    fit(*job(), "debug.fast_dev_run=true")
    assert runs.summary("run")["step"] == 1
    cli("fit", *job(), "debug.limit_train_batches=0.67", "debug.limit_val_batches=0", "output_dir=limited")
    assert (runs.summary("limited")["step"], runs.summary("limited")["best"]) == (4, None)
    cli("fit", *job(), *SGD, "debug.overfit_batches=1", "max_duration=60ep", "eval_interval=null", "output_dir=overfit")
    assert runs.summary("overfit")["metrics"]["val/accuracy"] == 1


@pytest.mark.slow
def test_compile_gives_the_same_weights_under_the_same_names():
    fit(*job(), *SGD, "compile=true", "max_duration=2ba", "debug.limit_val_batches=0")
    cli("fit", *job(), *SGD, "max_duration=2ba", "output_dir=eager")
    runs.assert_close(runs.tensors("run"), runs.tensors("eager"), 1e-6)
