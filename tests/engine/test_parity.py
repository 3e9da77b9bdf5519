"""The engine against loops written by hand. They use SGD, since Adam would cancel a wrongly scaled gradient."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import runs, toys
from tests.support.commands import SGD, cli, job
from tests.support.meta import meta_steps

IN_ORDER = ["loader.shuffle=false", "output_dir=run"]


def by_hand(
    model, dataset, optimizer, factor=lambda step: 1.0, clip=lambda: None, batch=16, epochs=2, loss=F.cross_entropy
):
    scheduler, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), []
    for _ in range(epochs):
        for inputs, labels in torch.utils.data.DataLoader(dataset, batch):
            optimizer.zero_grad()
            value = loss(model(inputs), labels)
            value.backward()
            clip()
            optimizer.step()
            scheduler.step()
            losses.append(value.item())
    return losses


def seeded(make, **arguments):
    torch.manual_seed(0)
    return make(**arguments)


def test_weights_and_losses_equal_a_hand_written_loop():
    cli("fit", *job(), *SGD, *IN_ORDER, "+model.batchnorm=true", "optimizer.weight_decay=0.01", "scheduler.warmup=2ba")
    model = seeded(toys.mlp, batchnorm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    losses = by_hand(
        model, toys.points(), optimizer, lambda t: t / 2 if t < 2 else (1 + math.cos(math.pi * (t - 2) / 4)) / 2
    )
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)
    assert list(runs.column("run", "train/loss").values()) == pytest.approx(losses, abs=1e-6)


def test_a_channels_last_cnn_with_fused_adamw_equals_the_plain_one():
    from trainctl.models import SmallCNN

    cli("fit", *job("pictures", None), *IN_ORDER, "model.dropout=0", "scheduler=constant", "optimizer.eps=1e-3")
    model = seeded(SmallCNN, num_classes=3, dropout=0)
    by_hand(model, toys.pictures(), torch.optim.AdamW(model.parameters(), 0.003, eps=1e-3))
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 2e-5)


@pytest.mark.parametrize("microbatch", [16, 13, 1])
@pytest.mark.parametrize(
    "kind",
    [
        job(),
        [*job("sequences", "Tagger"), "task._target_=toys.Tokens"],
        job("sequences", "Tagger"),
        [*job("pictures", None), "model._target_=toys.convnet", "+algorithm=[mixup,label_smoothing]"],
    ],
    ids=["samples", "tokens", "ignored targets", "mixed"],
)
def test_microbatches_give_the_update_of_one_pass(kind, microbatch):
    cli("fit", *kind, *SGD, "batch_size=40", "output_dir=whole")
    cli("fit", *kind, *SGD, "batch_size=40", f"microbatch_size={microbatch}", "output_dir=parts")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-6)
    assert runs.column("parts", "train/loss") == pytest.approx(runs.column("whole", "train/loss"), abs=1e-6)


def test_uneven_token_counts_equal_torchs_mean_over_tokens():
    tokens = [*job("sequences", "Tagger"), "task._target_=toys.Tokens", "optimizer.momentum=0"]
    cli("fit", *tokens, *SGD, *IN_ORDER, "scheduler=constant", "microbatch_size=5")
    model = seeded(toys.Tagger)
    by_hand(model, toys.sequences(), torch.optim.SGD(model.parameters(), 0.1))
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)


def test_a_weighted_loss_in_microbatches_equals_torchs(project):
    (project / "losses.py").write_text(
        "import torch\ndef weighted():\n    return torch.nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 5.0]))\n"
    )
    cli("fit", *job(), *SGD, *IN_ORDER, "scheduler=constant", "microbatch_size=5", "task.loss._target_=losses.weighted")
    model, loss = seeded(toys.mlp), torch.nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 5.0]))
    by_hand(model, toys.points(), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), loss=loss)
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)


def clip_adaptively(model, threshold):
    for weight in model.parameters():
        units = zip(weight.detach(), weight.grad, strict=True) if weight.ndim > 1 else [(weight.detach(), weight.grad)]
        for unit, gradient in units:
            gradient *= min(1, threshold * max(unit.norm(), 1e-3) / gradient.norm())


CLIPS = {
    "norm": lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "value": lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.05),
    "adaptive": lambda model: clip_adaptively(model, 0.05),
}


@pytest.mark.parametrize("kind", CLIPS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("amp_fp16", 2e-4), ("amp_bf16", 2e-3)])
def test_clipping_acts_once_on_the_unscaled_gradient(kind, precision, tolerance):
    clipping = [f"grad_clip.type={kind}", "grad_clip.threshold=0.05", f"precision={precision}", "microbatch_size=6"]
    cli("fit", *job(), *SGD, *IN_ORDER, "scheduler=constant", *clipping)
    model, unclipped = seeded(toys.mlp), seeded(toys.mlp)
    by_hand(
        model, toys.points(), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), clip=lambda: CLIPS[kind](model)
    )
    by_hand(unclipped, toys.points(), torch.optim.SGD(unclipped.parameters(), 0.1, momentum=0.9))
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), tolerance)
    assert (model[0].weight - unclipped[0].weight).abs().max() > 10 * tolerance


@pytest.mark.parametrize("optimizer", ["sgd", "decoupled_sgdw", "adamw"])
def test_fp16_overflows_are_skipped_and_counted_as_by_torchs_scaler(project, optimizer):
    from trainctl.optim import DecoupledSGDW

    (project / "losses.py").write_text(
        "import torch.nn.functional as F\ndef steep(outputs, y):\n    return 100 * F.cross_entropy(outputs, y)\n"
    )
    steep = ["task.loss._target_=losses.steep", "+task.loss._partial_=true", "precision=amp_fp16", "max_duration=4ep"]
    rates = [f"optimizer={optimizer}", "optimizer.lr=0.001", "optimizer.weight_decay=0.01", "scheduler=constant"]
    cli("fit", *job(), *IN_ORDER, *steep, *rates)

    model, scaler, skipped = seeded(toys.mlp), torch.amp.GradScaler("cpu"), 0
    kind = {"sgd": torch.optim.SGD, "decoupled_sgdw": DecoupledSGDW, "adamw": torch.optim.AdamW}[optimizer]
    plain = kind(model.parameters(), lr=0.001, weight_decay=0.01, **({} if optimizer == "adamw" else {"momentum": 0.9}))
    for inputs, labels in [*torch.utils.data.DataLoader(toys.points(), 16)] * 4:
        plain.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = 100 * F.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        skipped += not all(parameter.grad.isfinite().all() for parameter in model.parameters())
        scaler.step(plain)
        scaler.update()
    assert 0 < skipped < 10
    assert runs.summary("run")["skipped_steps"] == runs.rows("run")[-1]["skipped_steps"] == skipped
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-5)


@pytest.mark.parametrize(
    "extra",
    [
        [],
        ["microbatch_size=auto", "grad_clip.threshold=1", "optimizer=decoupled_sgdw", "task.train_metrics=true"],
        ["microbatch_size=24", "grad_clip.threshold=1", "grad_clip.type=adaptive"],
        ["+algorithm=[mixup,label_smoothing,progressive_resizing]", "data.augment.crop=true", "data.augment.flip=true"],
    ],
)
def test_a_step_runs_on_the_meta_device(extra):
    state = meta_steps(extra)
    assert {step for step, *_ in state.task.averages.entries()} == {1, 2}
    assert all(total.is_meta for _, _, total, _ in state.task.averages.entries())
    assert all(parameter.grad.is_meta for parameter in state.model.parameters())
