"""The ImageNet recipes against loops that are made of torchvision's and timm's own parts, or of Composer's formulas."""

import csv
import json
import math
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.optim import lr_scheduler, swa_utils
from torchvision import transforms
from torchvision.ops._utils import split_normalization_params

import trainctl
from tests.data.making import QUICK
from tests.imagenet.support import A3, MILD, RECIPES, RECORDED, STEPS_PER_EPOCH, V1, V2, Recorder, folder, small
from tests.support import runs
from tests.support.commands import cli, sabotage
from trainctl.config import targets
from trainctl.config.compose import compose
from trainctl.config.layers import Library
from trainctl.core.clock import Clock
from trainctl.core.duration import Duration

IMAGES = 1_281_167
EPOCHS_AND_BATCH = {V1: (90, 256), V2: (600, 1024), A3: (100, 2048), MILD: (36, 2048)}


class TorchvisionV1:
    def __init__(self, model, epochs, steps_per_epoch):
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 30, 0.1)
        self.loss = torch.nn.CrossEntropyLoss()

    def set_rate(self, epoch, step):
        if epoch > self.scheduler.last_epoch:
            self.scheduler.step()


class TorchvisionV2(TorchvisionV1):
    def __init__(self, model, epochs, steps_per_epoch):
        norms, others = split_normalization_params(model)
        groups = [{"params": others}, {"params": norms, "weight_decay": 0.0}]
        self.optimizer = torch.optim.SGD(groups, 0.5, momentum=0.9, weight_decay=2e-5)
        cosine = lr_scheduler.CosineAnnealingLR(self.optimizer, epochs - 5)
        warmup = lr_scheduler.LinearLR(self.optimizer, 0.01, total_iters=5)
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, [warmup, cosine], [5])
        self.loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)


class TimmA3:
    def __init__(self, model, epochs, steps_per_epoch):
        pytest.importorskip("timm")
        from timm import loss, optim, scheduler

        self.optimizer = optim.create_optimizer_v2(model, "lamb", lr=8e-3, weight_decay=0.02)
        options = {"num_epochs": epochs, "warmup_epochs": 5, "warmup_lr": 1e-4, "min_lr": 1e-6}
        self.scheduler, _ = scheduler.create_scheduler_v2(self.optimizer, "cosine", **options)
        self.loss = loss.BinaryCrossEntropy(smoothing=0.0, target_threshold=0.2)

    def set_rate(self, epoch, step):
        self.scheduler.step(epoch)


class ComposerMild:
    """DecoupledSGDW is SGD after a decay that follows the schedule."""

    def __init__(self, model, epochs, steps_per_epoch):
        self.optimizer = torch.optim.SGD(model.parameters(), 2.048, momentum=0.875)
        self.optimizer.register_step_pre_hook(self.decay)
        self.warmup, self.total = 8 * steps_per_epoch, epochs * steps_per_epoch

    def set_rate(self, epoch, step):
        cosine = (1 + math.cos(math.pi * (step - self.warmup) / (self.total - self.warmup))) / 2
        self.share = step / self.warmup if step < self.warmup else cosine
        self.optimizer.param_groups[0]["lr"] = 2.048 * self.share

    @torch.no_grad()
    def decay(self, *_):
        for weight in self.optimizer.param_groups[0]["params"]:
            weight.mul_(1 - 5e-4 * self.share)

    def loss(self, logits, labels):
        smoothed = 0.92 * F.one_hot(labels, logits.shape[1]) + 0.08 / logits.shape[1]
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="sum") / len(logits)


REFERENCES = {V1: TorchvisionV1, V2: TorchvisionV2, A3: TimmA3, MILD: ComposerMild}


def full_size(recipe):
    """The recipe's config, and its clock on ImageNet."""
    config = compose([f"+recipe={recipe}"]).config
    return config, Clock(Duration.parse(config["max_duration"]), config["batch_size"], IMAGES)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_rates_of_the_whole_run(recipe):
    epochs, batch_size = EPOCHS_AND_BATCH[recipe]
    per_epoch = math.ceil(IMAGES / batch_size)
    reference = REFERENCES[recipe](torch.nn.Linear(1, 1), epochs, per_epoch)
    config, clock = full_size(recipe)
    schedule = targets.build(config["scheduler"], "scheduler")
    assert clock.total_steps == epochs * per_epoch
    for epoch in range(epochs):
        for within in (0, 100, per_epoch - 1):
            clock.epoch, clock.step_in_epoch, clock.offset = epoch, within, within * batch_size
            clock.step = epoch * per_epoch + within
            reference.set_rate(epoch, clock.step)
            expected = reference.optimizer.param_groups[0]["lr"]
            assert config["optimizer"]["lr"] * schedule(clock) == pytest.approx(expected, abs=1e-12), clock


@pytest.mark.parametrize(
    ("recipe", "every", "kept", "first_epoch"),
    [(V2, 32, 1 - (1 - 0.99998) * 1024 * 32 / 600, 5), (MILD, 20, 2 ** (-20 / 100), 0)],
)
def test_the_average_on_imagenet(recipe, every, kept, first_epoch):
    config, clock = full_size(recipe)
    ema = config["algorithm"]["ema"]

    def steps(key):
        duration = Duration.parse(ema[key])
        return duration.value * (clock.total_steps if duration.unit == "dur" else 1)

    assert steps("update_interval") == pytest.approx(every, abs=0.002)
    assert 2 ** (-every / steps("half_life")) == pytest.approx(kept, abs=5e-7)
    assert math.ceil(steps("ema_start")) == clock.steps(Duration(first_epoch, "ep"))


@pytest.mark.parametrize(("recipe", "epochs"), [(V1, 2), (V2, 7), (A3, 7), (MILD, 10)])
def test_the_losses_and_updates(recipe, epochs, monkeypatch):
    # Rounding can tip a ReLU at zero, after which two right loops part.
    monkeypatch.setattr(F, "relu", lambda inputs, inplace=False: F.silu(inputs))
    monkeypatch.setattr(torch.Tensor, "relu_", lambda inputs: F.silu(inputs))
    cli("fit", *small(recipe), *RECORDED, f"max_duration={epochs}ep", "output_dir=run")
    model, batches = Recorder.last.model.train(), Recorder.last.batches
    if recipe == MILD:
        assert model.fc.bias.tolist() == pytest.approx([-math.log(3)] * 3)
        assert [images.shape[2] for images, _ in (batches[0], batches[-1])] == [8, 16]
    half_life = {V2: 0.02702 * len(batches), MILD: 100}.get(recipe)
    keeps = swa_utils.get_ema_multi_avg_fn(2 ** (-1 / half_life) if half_life else 0.0)
    average = swa_utils.AveragedModel(model, multi_avg_fn=keeps, use_buffers=True)
    reference = REFERENCES[recipe](model, epochs, STEPS_PER_EPOCH)
    losses = []
    for step, (images, labels) in enumerate(batches):
        reference.set_rate(step // STEPS_PER_EPOCH, step)
        reference.optimizer.zero_grad()
        loss = reference.loss(model(images), labels)
        loss.backward()
        reference.optimizer.step()
        average.update_parameters(model)
        losses.append(loss.item())
    tolerance = 2e-3 if recipe == MILD else 2e-4  # Mild's rate of 2 amplifies rounding to 1e-4 on some processors
    assert list(runs.column("run", "train/loss").values()) == pytest.approx(losses, abs=tolerance)
    expected = {name: value for name, value in average.module.state_dict().items() if value.is_floating_point()}
    trained = trainctl.load("run", trust=True).model.state_dict()
    torch.testing.assert_close({name: trained[name] for name in expected}, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("recipe", "side", "filter"), [(V1, 256, 2), (V2, 232, 2), (A3, 235, 3), (MILD, 232, 2)])
def test_the_images_at_their_published_sizes(recipe, side, filter):
    if recipe == A3:
        pytest.importorskip("timm")
    data = targets.build(compose([f"+recipe={recipe}", folder()]).config["data"], "data")
    photo = Image.effect_mandelbrot((500, 375), (-2, -1, 1, 1), 50).convert("RGB")
    photo.save("photos/val/blue/a.png")
    data.setup(0)
    expected = transforms.CenterCrop(224)(transforms.Resize(side, filter)(photo))
    pixels = torch.tensor(data.datasets["val"][0][0]["image"]).permute(2, 0, 1)
    runs.assert_close(pixels.int(), transforms.PILToTensor()(expected).int(), 1)
    images, _ = data.transform(data.collate([data.datasets["train"][0]]), None)
    assert images.shape[2:] == ({V1: 224, A3: 160}.get(recipe, 176),) * 2


@pytest.mark.parametrize("option", ["image_table", "hf_dataset", "food101", "webdataset"])
def test_another_source_of_photos_keeps_every_setting(option):
    library = Library()
    tuned = compose([f"+recipe={A3}"], library).config["data"]
    keys = ("image_size", "train_image_size", "crop_ratio", "interpolation", "augment")
    swapped = compose([f"+recipe={A3}", f"data={option}"], library)
    assert not swapped.notes
    assert {key: swapped.config["data"][key] for key in keys} == {key: tuned[key] for key in keys}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_on_shards_and_scores_them_as_it_does_folders(recipe):
    command = ["fit", *small(recipe), *RECORDED, "max_duration=2ba"]
    command.remove("data.root=photos")
    for split in ("train", "val"):
        with tarfile.open(f"{split}.tar", "w") as shard:
            for number, photo in enumerate(sorted(Path("photos", split).glob("*/*"))):
                Path("label").write_text(photo.parent.name)
                shard.add(photo, f"{number}{photo.suffix}")
                shard.add("label", f"{number}.cls")
    cli(*command, "data=webdataset", "data.train=train.tar", "data.val=val.tar", "output_dir=run")
    assert [images.shape[0] for images, _ in Recorder.last.batches] == [12, 12]
    assert max(images.shape[2] for images, _ in Recorder.last.batches) <= 16
    on_photos = csv.DictReader(cli("predict", "run", "photos/val", "--trust").out.splitlines())
    on_shards = csv.DictReader(cli("predict", "run", "--trust", "--split", "val").out.splitlines())
    expected = [float(row["confidence"]) for row in on_photos]
    assert len(expected) == 6
    assert [float(row["confidence"]) for row in on_shards] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_resnet50_itself_steps(recipe):
    if recipe == A3:
        pytest.importorskip("timm")
    sizes = ["data.image_size=32", "data.train_image_size=32", "batch_size=4", "max_duration=2ba"]
    cli("fit", f"+recipe={recipe}", folder(), *QUICK, *sizes, "checkpoint.weights_only=true", "output_dir=run")
    assert runs.summary("run")["step"] == 2
    assert runs.tensors("run")["layer4.2.conv3.weight"].shape == (2048, 512, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [V2, A3])
def test_it_resumes_exactly_with_other_workers_and_is_scored_from_its_checkpoint(recipe):
    command = ["fit", *small(recipe), "model.width=4", "max_duration=3ep", "logger=[csv,tensorboard]"]
    cli(*command, "output_dir=whole")
    cli(*command, *sabotage("SIGTERM", 3), "output_dir=parts", status=143)
    cli("resume", "parts", "loader.num_workers=1")
    runs.assert_same_ending("parts", "whole")
    scores = json.loads(cli("eval", "whole", "--json").out)
    assert scores["val/loss"] == pytest.approx(runs.summary("whole")["metrics"]["val/loss"], abs=1e-5)
    assert "prediction" in cli("predict", "whole", next(Path("photos/val/red").iterdir())).out


@pytest.mark.slow
def test_shards_and_microbatches_give_the_weights_of_one_process():
    # 24 images in batches of 11 end on 2, which leaves the third rank none. Of the head's 3 rows, each rank has one.
    command = ["fit", *small(A3, "model._target_=toys.convnet"), "loader.repeats=2", "loader.balance_classes=true"]
    command += ["batch_size=11", "scheduler.initial=1", "log_interval=1ba"]
    cli(*command, "output_dir=one")
    cli(*command, "devices=3", "strategy=fsdp", "microbatch_size=3", "output_dir=many")
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), 1e-5)
    assert runs.column("many", "train/loss") == pytest.approx(runs.column("one", "train/loss"), abs=1e-5)


def test_composers_starting_weights():
    cli("fit", *small(MILD), *RECORDED, "model.width=32", "max_duration=2ba")
    model = Recorder.last.model
    for layer in (model.layer2[0].conv1, model.layer3[0].conv1, model.fc):
        assert layer.weight.std().item() == pytest.approx(math.sqrt(2 / layer.weight[0].numel()), rel=0.1)
    gains = torch.cat([layer.weight for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)])
    assert gains.detach().histc(4, 0, 1).tolist() == pytest.approx([len(gains) / 4] * 4, rel=0.2)
