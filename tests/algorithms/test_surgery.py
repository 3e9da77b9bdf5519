"""BlurPool, squeeze-excite, stochastic depth and ghost BatchNorm against their definitions, on real architectures."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.models.resnet import Bottleneck

from tests.algorithms.harness import draws, started
from tests.support import runs
from trainctl import InputError
from trainctl.algorithms import BlurPool, GhostBatchNorm, SqueezeExcite, StochasticDepth
from trainctl.algorithms.surgery.blurpool import Blur
from trainctl.models import CifarResNet, SmallCNN

IMAGE = [
    [-4, 6, -4, 0, 1, -1],
    [11, 3, 9, 12, 12, 9],
    [3, 11, -1, 1, 0, -4],
    [6, -4, 0, 1, -1, 11],
    [3, 9, 12, 12, 9, 3],
    [11, -1, 1, 0, -4, 6],
]
BLURRED = [
    [1.3125, 2.125, 1.8125, 2.4375, 2.9375, 1.75],
    [4.0625, 5.0, 4.625, 5.5, 5.5, 3.1875],
    [4.1875, 4.5, 3.125, 3.0, 3.0625, 2.1875],
    [3.0, 3.3125, 3.0625, 3.0, 3.125, 3.0625],
    [3.6875, 4.625, 5.5, 5.5, 4.625, 3.6875],
    [3.5625, 3.3125, 2.9375, 2.4375, 1.8125, 1.9375],
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operated(model, *algorithms):
    model = copy.deepcopy(model)
    for algorithm in algorithms:
        algorithm.modify_model(model)
    return model


@pytest.mark.parametrize(
    ("layer", "composers"),
    [
        (Blur(), BLURRED),
        (Blur(2), [[1.3125, 1.8125, 2.9375], [4.1875, 3.125, 3.0625], [3.6875, 5.5, 4.625]]),
        (nn.MaxPool2d(2, 2), [[5.9375, 8.5625, 6.75], [8.0625, 7.6875, 7.25], [6.125, 9.0, 5.875]]),
        (nn.MaxPool2d(3, 2, 1), [[6.1875, 8.8125, 9.0], [8.3125, 11.8125, 11.9375], [8.5, 12.0, 11.625]]),
    ],
)
def test_blurred_values_equal_composers(layer, composers):
    blurred = operated(layer, BlurPool())(torch.tensor([[IMAGE]]).float())
    runs.assert_close(blurred, torch.tensor([[composers]]), 1e-6)


def test_only_strided_convolutions_with_enough_inputs_are_blurred():
    plain = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 4, 3, 2, 1))
    images = torch.randn(2, 3, 23, 20)
    features = plain[:2](images)
    runs.assert_close(operated(plain, BlurPool())(images), plain[2](Blur()(features)))
    dense = F.conv2d(features, plain[2].weight, plain[2].bias, padding=1)
    runs.assert_close(operated(plain, BlurPool(blur_first=False))(images), Blur(2)(dense))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 2, 1), (2, 3, 0)])
def test_a_blurred_pool_keeps_its_output_size(kernel, stride, padding, ceil_mode):
    pool = nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil_mode)
    for side in range(3, 10):
        images = torch.randn(1, 2, side, side + 1)
        blurred = operated(pool, BlurPool())(images)
        assert blurred.shape == pool(images).shape
        assert blurred.isfinite().all()


@pytest.mark.parametrize(("latent", "width"), [(5, 5), (0.25, 3)])
def test_squeeze_excite_gates_the_convolutions_that_are_wide_on_both_sides(latent, width):
    plain = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 12, 3), nn.Conv2d(12, 4, 1))
    model, images = operated(plain, SqueezeExcite(latent, min_channels=8)), torch.randn(2, 3, 6, 6)
    down, up = (value for name, value in model.state_dict().items() if name not in plain.state_dict())
    assert (down.shape, up.shape) == ((width, 12), (12, width))
    features = plain[:2](images)
    gates = torch.sigmoid(F.relu(features.mean((2, 3)) @ down.T) @ up.T)
    runs.assert_close(model(images), plain[2](features * gates.view(2, 12, 1, 1)), 1e-6)


def residual_pair():
    return nn.Sequential(Bottleneck(8, 2), Bottleneck(8, 2))


def branch(block, features):
    inner = block.bn2(block.conv2(block.bn1(block.conv1(features)).relu())).relu()
    return block.bn3(block.conv3(inner))


@pytest.mark.parametrize(("distribution", "rates"), [("linear", (0.2, 0.4)), ("uniform", (0.4, 0.4))])
def test_in_evaluation_a_branch_is_scaled_by_its_chance_of_running(distribution, rates):
    plain, images = residual_pair().eval(), torch.randn(2, 8, 4, 4)
    model, expected = operated(plain, StochasticDepth(drop_rate=0.4, drop_distribution=distribution)), images
    for block, rate in zip(plain, rates, strict=True):
        expected = (expected + (1 - rate) * branch(block, expected)).relu()
    runs.assert_close(model(images), expected, 1e-6)


def test_a_skipped_block_does_no_work_and_one_that_runs_is_not_rescaled():
    depth, plain, images = StochasticDepth(drop_rate=0.6), residual_pair(), torch.rand(2, 8, 2, 2)
    model = operated(plain, depth)
    state = started(depth, (images, None), model)
    depth.before_step(state)
    for seed in range(300):
        depth.transform_batch(state, None, draws(2, seed))
        expected = images
        for block, original in zip(model, plain, strict=True):
            expected = expected if block.skip else original(expected)
        runs.assert_close(model(images), expected)
    assert [block.bn1.num_batches_tracked.item() / 300 for block in model] == pytest.approx([0.7, 0.4], abs=0.07)


def test_per_sample_a_branch_is_zeroed_or_left_as_it_is():
    plain, images = residual_pair()[:1], torch.rand(1000, 8, 2, 2)
    outputs = operated(plain, StochasticDepth("sample", drop_rate=0.3))(images)
    dropped = (outputs == images).flatten(1).all(1)
    runs.assert_close(outputs[~dropped], plain(images)[~dropped])
    assert dropped.float().mean().item() == pytest.approx(0.3, abs=0.05)


def test_skipping_blocks_is_refused_for_a_compiled_model():
    depth = StochasticDepth()
    state = started(depth, None, operated(residual_pair(), depth))
    with pytest.raises(InputError, match="stochastic_method=sample"):
        depth.start(replace(state, settings=replace(state.settings, compile=True)))


def test_drop_rates_warm_up_from_zero():
    depth = StochasticDepth(drop_rate=0.4, drop_warmup="0.2dur")
    model, chances = operated(residual_pair(), depth), []
    state = started(depth, None, model)
    for state.clock.step in (0, 10, 20, 90):
        depth.before_step(state)
        chances.append(model[1].survival.item())
    assert chances == pytest.approx([1, 0.8, 0.6, 0.6])


def test_ghost_batchnorm_normalises_near_equal_parts_and_shares_the_momentum_among_them():
    layer, features = nn.BatchNorm1d(3, momentum=0.3), torch.randn(10, 3) + 1
    started(GhostBatchNorm(4), None, layer)
    parts, mean = features.split([4, 3, 3]), torch.zeros(3)
    expected = [(part - part.mean(0)) / (part.var(0, correction=0) + 1e-5).sqrt() for part in parts]
    runs.assert_close(layer(features), torch.cat(expected), 1e-5)
    for part in parts:
        mean += 0.1 * (part.mean(0) - mean)
    runs.assert_close(layer.running_mean, mean, 1e-6)
    assert layer.momentum == 0.3
    runs.assert_close(layer(features[:3]), F.batch_norm(features[:3], None, None, training=True), 1e-6)
    runs.assert_close(layer.eval()(features), F.batch_norm(features, layer.running_mean, layer.running_var))


def test_ghost_batchnorm_makes_no_part_of_one_sample_and_a_copy_has_its_own_statistics():
    layer = nn.BatchNorm1d(3)
    for _ in range(2):
        started(GhostBatchNorm(2), None, layer)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(layer)))
    twin(torch.randn(5, 3))
    assert (twin.num_batches_tracked, layer.num_batches_tracked) == (2, 0)


def from_timm(name, **arguments):
    timm = pytest.importorskip("timm")
    small = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "zero_init_last": False}
    return timm.create_model(name, num_classes=3, **small, **arguments)


RESNETS = {
    "cifar": lambda: CifarResNet(3, depth=8),
    "basic": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, num_classes=3),
    "bottleneck": lambda: torchvision.models.ResNet(Bottleneck, [1] * 4, num_classes=3, width_per_group=8),
    "timm basic": lambda: from_timm("resnet18"),
    "timm bottleneck": lambda: from_timm("seresnet50"),
}
SURGERY = (BlurPool(), SqueezeExcite(4, min_channels=16), StochasticDepth())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if "timm" in name else name for name in RESNETS]
)
def test_surgery_keeps_the_names_and_the_model_can_be_copied(name):
    plain, images = RESNETS[name]().eval(), torch.randn(2, 3, 32, 32)
    runs.assert_close(operated(plain, StochasticDepth(drop_rate=0))(images), plain(images))
    model = operated(plain, *SURGERY)
    new, unused = model.load_state_dict(plain.state_dict(), strict=False)
    assert not unused
    assert {key.split(".")[-1] if "survival" in key else key.split(".")[-3] for key in new} == {
        "survival",
        "squeeze_excite",
    }
    outputs = model(images)
    runs.assert_close(pickle.loads(pickle.dumps(model))(images), outputs)
    runs.assert_close(operated(model, *SURGERY)(images), outputs)  # a second time changes nothing
    model.train()(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.slow
def test_timms_own_stochastic_depth_is_not_doubled_and_its_fused_batchnorm_keeps_its_activation():
    with pytest.raises(InputError, match="drop_path_rate"):
        operated(from_timm("resnet18", drop_path_rate=0.1), StochasticDepth())
    layer, features = pytest.importorskip("timm.layers").BatchNormAct2d(3), torch.randn(8, 3, 2, 2)
    expected = torch.cat([layer(part) for part in features.split(4)])
    started(GhostBatchNorm(4), None, layer)
    runs.assert_close(layer(features), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("make", [RESNETS["cifar"], lambda: SmallCNN(3)], ids=["resnet", "small_cnn"])
def test_an_operated_model_exports(make, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    plain = make()
    model = operated(plain, *(SURGERY if isinstance(plain, CifarResNet) else SURGERY[:2])).eval()
    example, images = torch.randn(2, 3, 15, 15), torch.randn(5, 3, 15, 15)
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (onnx,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    for outputs in (program.module()(images), torch.jit.trace(model, example)(images), torch.from_numpy(onnx)):
        runs.assert_close(outputs, model(images), 1e-5)
