"""Gradient norms, against NumPy's of gradients taken by hand or written down whole."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.callbacks.monitor_support import fit
from tests.support import runs, toys
from tests.support.commands import SGD, callback, cli, job, sabotage

NORMS = ["+callback=[grad_norm]", "callback.grad_norm.per_layer=true", "logger=[csv]"]
NOTED = callback("noted", "watched.Gradients")


def noted():
    return [json.loads(line) for line in Path("gradients.jsonl").read_text().splitlines()]


def norm(gradients, p=2, layer=""):
    return np.linalg.norm(np.concatenate([gradients[name] for name in gradients if name.startswith(layer)]), p)


@pytest.mark.parametrize(
    ("p", "extra", "tolerance"),
    [
        *((p, [], 1e-5) for p in (0.5, 1, 2, 3, 100, math.inf)),
        (2, ["microbatch_size=5", "grad_clip.threshold=0.001"], 1e-5),
        (2, ["precision=amp_fp16"], 1e-2),
    ],
)
def test_the_norm_is_of_the_whole_unscaled_gradient_before_clipping(p, extra, tolerance):
    fit(*job(), *NORMS, f"callback.grad_norm.p={p}", "loader.shuffle=false", "max_duration=1ba", *extra)
    torch.manual_seed(0)
    model, (inputs, labels) = toys.mlp(), toys.points()[:16]
    F.cross_entropy(model(inputs), labels).backward()
    gradients = {name: each.grad.double().flatten().numpy() for name, each in model.named_parameters()}
    name = f"grad_norm/l{p}"
    expected = {name: norm(gradients, p), f"{name}_max": norm(gradients, p)}
    expected |= {f"{name}/{layer}": norm(gradients, p, layer) for layer in "04"}
    logged = {key: value for key, value in runs.rows("run")[0].items() if key.startswith("grad_norm")}
    assert logged == pytest.approx(expected, rel=tolerance)


def test_a_row_has_the_mean_and_the_largest_since_the_row_before():
    fit(*job(), *SGD, "+callback=[grad_norm]", *NOTED, "log_interval=3ba")
    each = [norm(gradients) for gradients in noted()]
    assert runs.column("run", "grad_norm/l2") == pytest.approx({3: np.mean(each[:3]), 6: np.mean(each[3:])})
    assert runs.column("run", "grad_norm/l2_max") == pytest.approx({3: max(each[:3]), 6: max(each[3:])})
    assert not [name for name in runs.rows("run")[0] if name.startswith("grad_norm/l2/")]


def test_a_step_that_fp16_skips_is_left_out():
    overflow = callback("overflow", "watched.Overflow", step=1)
    fit(*job(), *NORMS, *NOTED, *overflow, "precision=amp_fp16", "log_interval=3ba", "max_duration=3ba")
    first, second, third = (norm(gradients) for gradients in noted())
    assert not math.isfinite(second) and runs.summary("run")["skipped_steps"] == 1
    assert runs.column("run", "grad_norm/l2")[3] == pytest.approx((first + third) / 2)


@pytest.mark.slow
def test_without_fp16_an_infinite_gradient_shows():
    overflow = callback("overflow", "watched.Overflow", step=1)
    fit(*job(), *NORMS, *overflow, status=1)
    assert not math.isfinite(runs.column("run", "grad_norm/l2")[2])


@pytest.mark.slow
def test_each_optimizer_has_its_own():
    gan = ["+recipe=gan_fashion_mnist", "data=fashion_sample", "model.width=4", "model.latent_size=6", "batch_size=6"]
    fit(*gan, *NORMS, *NOTED, "accelerator=cpu", "max_duration=1ba", "debug.limit_val_batches=1")
    row = runs.rows("run")[0]
    for name, gradients in zip(("discriminator", "generator"), noted(), strict=True):
        assert row[f"grad_norm/l2_{name}"] == pytest.approx(norm(gradients, layer=name), rel=1e-5)


@pytest.mark.slow
def test_sparse_gradients_count_and_layers_without_any_have_no_column():
    sparse = [*job("sequences", None), "model._target_=watched.Bag", "task._target_=toys.Tokens", *SGD]
    fit(*sparse, "optimizer.weight_decay=0", *NORMS, *NOTED, "max_duration=1ba")
    row = runs.rows("run")[0]
    assert row["grad_norm/l2"] == row["grad_norm/l2/embed"] == pytest.approx(norm(noted()[0]))
    assert "grad_norm/l2/spare" not in row


@pytest.mark.parametrize(("change", "p"), [("p=1", 1), ("per_layer=false", 2)])
@pytest.mark.slow
def test_a_resume_with_other_settings_does_not_mix_them(change, p):
    fit(*job(), *NORMS, *NOTED, "log_interval=3ba", *sabotage("SIGTERM", 2), status=143)
    cli("resume", "run", f"callback.grad_norm.{change}")
    assert runs.column("run", f"grad_norm/l{p}")[3] == pytest.approx(norm(noted()[2], p))
