"""What holds for all the monitors together."""

from pathlib import Path

import pytest

from tests.callbacks.monitor_support import EVERY, fit
from tests.support import runs
from tests.support.commands import SGD, cli, job, refused, sabotage
from tests.support.meta import meta_steps

ROUGH = [*job("Noisy"), "+model.dropout=0.3", "+model.batchnorm=true", "+algorithm=[mixup,ema]", "logger=[csv]"]
ALL = [f"+callback=[{EVERY}]", "callback.grad_norm.per_layer=true", "callback.profiler.trace_start=1ba"]
VARIANTS = (["precision=amp_fp16", "microbatch_size=6"], ["data.val=null"])


@pytest.mark.parametrize("extra", [[], *(pytest.param(each, marks=pytest.mark.slow) for each in VARIANTS)])
def test_they_change_no_result(extra):
    plain = [*(each for each in ROUGH if "data.val=null" not in extra or "data.val" not in each), *extra]
    fit(*plain, run="plain")
    fit(*plain, *ALL)
    runs.assert_close(runs.tensors("run"), runs.tensors("plain"))
    for watched, row in zip(runs.rows("run"), runs.rows("plain"), strict=True):
        assert row.items() < watched.items()


@pytest.mark.parametrize("p", [2, 3, "inf"])
def test_they_read_nothing_from_the_device_in_a_step(p):
    monitors = EVERY.replace("predictions,", "")  # which has no hook in a step, and reads one prediction at the start
    chosen = [f"+callback=[{monitors}]", f"callback.grad_norm.p={p}", "callback.grad_norm.per_layer=true"]
    state = meta_steps([*job(), *SGD, *chosen], steps=3)
    assert state.clock.step == 3
    assert [entry[2].device.type for entry in state.task.averages.entries()] == ["meta"] * 3


def test_a_monitor_that_does_read_fails_that_test():
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        meta_steps([*job(), *SGD, "+callback.reader._target_=watched.Gradients"])


@pytest.mark.parametrize("hook", ["on_step_end", "on_val_batch"])
@pytest.mark.slow
def test_what_is_not_a_time_or_a_size_resumes_exactly(hook):
    monitors = ["+callback=[learning_rate,grad_norm,predictions]", "callback.grad_norm.per_layer=true"]
    stop = sabotage("SIGTERM", 2 if hook == "on_step_end" else 3, hook=hook)
    overrides = [*ROUGH, "logger=[csv,tensorboard]", "log_interval=4ba", *monitors, *stop]
    fit(*overrides, run="broken", status=143)
    cli("resume", "broken")
    fit(*overrides, run="whole")
    runs.assert_same_ending("broken", "whole")
    broken, whole = (
        {path.name: path.read_bytes() for path in Path(run).glob("samples/*/*")} for run in ("broken", "whole")
    )
    assert broken == whole and len(whole) == 2


@pytest.mark.slow
def test_they_can_be_added_at_a_resume_and_leave_the_test_row_alone():
    tested = ["data.test._target_=toys.points", "data.test.size=9"]
    fit(*job(), *tested, *sabotage("SIGTERM", 3, hook="on_val_batch"), status=143)
    cli("resume", "run", *ALL)
    assert list(runs.column("run", "speed/step_seconds")) == list(runs.column("run", "grad_norm/l2")) == [4, 5, 6]
    logged = [(step, tag) for step, tag, _ in runs.events("run")]
    assert (6, "test/loss") in logged and len(logged) == len(set(logged))


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("grad_norm", "p=0", "must be above 0"),
        ("grad_norm", "p=max", "must be a number or inf"),
        ("speed", "window=100", "needs a unit"),
        ("speed", "window=100tok", "counts no tokens"),
        ("predictions", "count=1000", "at most 64"),
        ("model_summary", "depth=0", "at least 1"),
        ("profiler", "trace_length=101ba", "1 to 100 steps"),
        ("profiler", "trace_length=0ba", "1 to 100 steps"),
        ("disk", "disk=floppy7", "no disk 'floppy7'"),
        ("network", "interface=pigeon0", "no network interface 'pigeon0'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_the_first_step(name, setting, message):
    assert message in refused("fit", *job(), f"+callback=[{name}]", f"callback.{name}.{setting}", "output_dir=run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks_they_give_what_one_process_does(strategy):
    # The last batch has one sample, so the second rank has none.
    common = [*job(model=None, train=33, val=9), "model._target_=watched.blocks", *SGD, *ALL, "logger=[csv]"]
    for p in (3, "inf"):
        common += [f"+callback.p{p}._target_=trainctl.callbacks.GradNormMonitor", f"+callback.p{p}.p={p}"]
    common += ["microbatch_size=5", "eval_batch_size=9", "callback.profiler.trace_length=1ba"]
    fit(*common, run="one")
    fit(*common, "devices=2", f"strategy={strategy}")
    norms = [name for name in runs.rows("one")[0] if name.startswith("grad_norm/")]
    assert len(norms) == 10
    for name in norms:
        assert runs.column("run", name) == pytest.approx(runs.column("one", name), rel=1e-4), name
    assert runs.rows("run")[0].keys() == runs.rows("one")[0].keys()
    assert Path("run/samples/predictions/step-000006.txt").read_text().count("predicted: ") >= 5
    assert sorted(path.name for path in Path("run/profile").glob("*.json")) == [
        f"trace-step-000002-rank{rank}.json" for rank in (0, 1)
    ]
    tables = [Path(run, "train.log").read_text().partition(" module ")[2].partition("MiB")[0] for run in ("one", "run")]
    assert tables[0] == tables[1] != ""
