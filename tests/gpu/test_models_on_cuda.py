"""Each kind of model, at a tiny size, against the same job on the CPU."""

import json
from pathlib import Path

import pytest
import torch

from tests.gpu.device import DEVICE, EXACT, ON_DEVICE, needs_cuda, needs_device
from tests.support import runs
from tests.support.commands import cli, job, sabotage
from tests.support.tiny_recipes import tiny

pytestmark = [pytest.mark.gpu, needs_device]

SHORT = ["max_duration=4ba", "log_interval=1ba", "eval_interval=null", "loader.num_workers=0"]
# The devices draw different dropout masks.
WITHOUT_DROPOUT = {
    "gpt2_text": ["++model.options={resid_pdrop:0,embd_pdrop:0,attn_pdrop:0}"],
    "bert_text_classification": [
        "++model.options={hidden_dropout_prob:0,attention_probs_dropout_prob:0}",
        "algorithm=[]",
    ],
    "vilt_food101": ["model.dropout=0"],
    "char_lstm": ["model.dropout=0"],
    "cifar10_94": [
        "model.widths=[16,32]",
        "model.depths=[2,1]",
        "param_groups.head.lr=1",
        "param_groups.biases.lr=0.1",
    ],
}

MODELS = """
import torch

class Stacked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(1, 8, 2, dropout=0.3, batch_first=True), torch.nn.Linear(8, 3)
    def forward(self, inputs):
        return self.head(self.lstm(inputs[:, :, None])[0][:, -1])
"""


@pytest.mark.parametrize("recipe", WITHOUT_DROPOUT)
def test_the_losses_are_the_cpus_in_every_precision(recipe):
    overrides = [*tiny(recipe), *WITHOUT_DROPOUT[recipe], *SHORT]
    cli("fit", *overrides, "accelerator=cpu", "output_dir=cpu")
    expected = runs.column("cpu", "train/loss")
    for precision in ("fp32", "auto", "amp_fp16") if DEVICE == "cuda" else ("fp32",):
        cli("fit", *overrides, *ON_DEVICE, f"precision={precision}", "tf32=false", f"output_dir={precision}")
        found = runs.column(precision, "train/loss")
        # fp16 may skip its first updates, while it finds its scale.
        steps = [1] if runs.summary(precision)["skipped_steps"] else list(expected)
        tolerance = 0.01 if precision == "fp32" else 0.05
        assert [found[step] for step in steps] == pytest.approx([expected[step] for step in steps], rel=tolerance)


@pytest.mark.parametrize("recipe", ["gpt2_text", "vilt_food101", "cifar10_94", "stacked_lstm"])
def test_a_deterministic_model_resumes_exactly(recipe, project):
    (project / "models.py").write_text(MODELS)
    own = [*job(model=None), "model._target_=models.Stacked"] if recipe == "stacked_lstm" else tiny(recipe)
    overrides = [*own, *SHORT, *ON_DEVICE, "deterministic=true", *sabotage("SIGTERM", 2)]
    cli("fit", *overrides, "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending("broken", "whole")


@pytest.mark.parametrize("recipe", ["gpt2_text", "char_lstm"])
def test_generation_gives_the_cpus_text(recipe):
    cli("fit", *tiny(recipe), *EXACT, *SHORT, "max_duration=30ba", "optimizer.lr=0.01", "output_dir=run")
    greedy = ["the cat", "task.generation.temperature=0", "task.generation.max_new_tokens=8", "--format", "jsonl"]
    on_device, on_cpu = (json.loads(cli("predict", "run", *greedy, "--device", each).out) for each in (DEVICE, "cpu"))
    assert on_device["prediction"] and on_device == on_cpu
    assert list(Path("run/samples").iterdir())


@needs_cuda
def test_muons_batches_and_the_crops_are_the_cpus():
    from trainctl.core.draws import Draws
    from trainctl.data.image.batch_transforms import Augment, crop_and_flip
    from trainctl.optim.orthogonalize import orthogonalized

    filters = [torch.randn(shape) for shape in [(64, 32, 3, 3), (32, 8, 3, 3)]]
    for batched, alone in zip(orthogonalized([each.cuda() for each in filters], 3), filters, strict=True):
        torch.testing.assert_close(batched.float().cpu(), orthogonalized([alone], 3)[0], atol=0.02, rtol=0)
    images = torch.randint(256, (9, 3, 8, 10), dtype=torch.uint8)
    for mode in ("zeros", "reflect"):
        on_cpu, on_gpu = (
            crop_and_flip(each, Augment(True, True, 2, mode), Draws((0,), 0, 9, 9)) for each in (images, images.cuda())
        )
        assert torch.equal(on_gpu.cpu(), on_cpu)
