"""Every bundled recipe takes CUDA's branches without a stray tensor, and without waiting for the device in a step."""

import pytest
import torch

from tests.support.commands import job
from tests.support.fake_cuda import fake_fit
from tests.support.tiny_recipes import RECIPES, tiny

QUICK_RECIPES = ("quickstart", "cifar10_fast", "finetune_images", "table")
UNAVOIDABLE_WAITS = {
    "backbone.py:_remove_padding": "ViLT reads a pass's longest sequence, to spare the work on its padding",
}
# By recipe, the beginnings of places. torchvision's Faster R-CNN filters, matches and samples boxes by masks whose
# sizes it has to read, in the backward pass too. Its sampler runs on the host, where each image can have a seed.
WAITS_IN_RECIPE = {
    "detection": (
        *("generalized_rcnn.py", "transform.py", "anchor_utils.py", "rpn.py", "roi_heads.py", "poolers.py", "boxes.py"),
        *("_utils.py", "_autograd_registrations.py", "detectors.py:_SeededSampler", "precision.py:Precision.backward"),
    )
}

PROBES = """
import torch

class Probe(torch.nn.Linear):
    def __init__(self, fault):
        super().__init__(6, 3)
        self.fault = fault
    def forward(self, inputs):
        if self.training:
            eval(self.fault)
        return super().forward(inputs)

class Stacked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(1, 4, 2, dropout=0.5, batch_first=True), torch.nn.Linear(4, 3)
    def forward(self, inputs):
        return self.head(self.lstm(inputs[:, :, None])[0][:, -1])
"""


@pytest.fixture
def probes(project):
    (project / "probes.py").write_text(PROBES)


def with_fault(fault):
    return fake_fit(*job(model=None), "model._target_=probes.Probe", f'+model.fault="{fault}"')


@pytest.mark.parametrize("precision", ["amp_bf16", pytest.param("amp_fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "recipe", [name if name in QUICK_RECIPES else pytest.param(name, marks=pytest.mark.slow) for name in RECIPES]
)
def test_a_recipe(recipe, precision):
    watched = fake_fit(*tiny(recipe), f"precision={precision}")
    assert watched.launches > 20
    waits = {place for place in watched.waits if not place.startswith(WAITS_IN_RECIPE.get(recipe, ()))}
    assert waits <= UNAVOIDABLE_WAITS.keys()
    assert watched.dtypes("_log_softmax") <= {torch.float32}


@pytest.mark.parametrize(
    "extra",
    [
        ["+algorithm=[sam,ema]", "grad_clip.threshold=1", "microbatch_size=auto", "precision=amp_fp16"],
        ["optimizer=lamb", "precision=amp_fp16", "scheduler=one_cycle", "scheduler.cycle_momentum=true"],
        ["optimizer=muon", "precision=amp_fp16", "grad_clip.threshold=1"],
        ["+algorithm=[cutmix,blurpool]", "microbatch_size=3", "task.metrics=[f1]", "task.train_metrics=false"],
        ["+task.loss._target_=torch.nn.CrossEntropyLoss"],
    ],
)
def test_other_settings(extra):
    watched = fake_fit(*tiny("quickstart"), *extra)
    assert not watched.waits
    assert watched.dtypes("_log_softmax") == {torch.float32}


def test_the_harness_fails_on_a_stray_cpu_tensor(probes):
    with pytest.raises(RuntimeError, match=r"two different devices|same device"):
        with_fault("inputs + torch.ones(6)")


@pytest.mark.parametrize(
    "fault",
    [
        "inputs.sum().item()",
        "inputs.cpu()",
        "torch.ones(6).to(inputs.device)",
        "torch.tensor([1, 2], device=inputs.device)",
        "inputs[inputs > 0]",
        "inputs.nonzero()",
    ],
)
def test_the_harness_notices_a_wait(probes, fault):
    assert with_fault(fault).waits.total() >= 2


@pytest.mark.slow
def test_the_harness_notices_a_hugging_face_model_reading_its_mask(monkeypatch):
    monkeypatch.setattr("trainctl.runtime.hugging_face._mask", lambda make, *given, **named: make(*given, **named))
    assert any(place.startswith("masking_utils.py") for place in fake_fit(*tiny("gpt2_text")).waits)


@pytest.mark.parametrize(("precision", "dtype"), [("amp_bf16", torch.float32), ("amp_fp16", torch.float16)])
def test_a_recurrent_layer_takes_fp16_only_with_loss_scaling(probes, precision, dtype):
    watched = fake_fit(*job(model=None), "model._target_=probes.Stacked", f"precision={precision}")
    assert watched.dtypes("_thnn_fused_lstm_cell") == {dtype}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "most"), [("cifar10_94", 160), ("cifar10_resnet50", 570)])
def test_the_kernels_of_a_step_stay_few(recipe, most):
    assert fake_fit(*tiny(recipe)).launches <= most
