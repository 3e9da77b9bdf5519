"""Model FLOPs utilisation, against torch's count of a real forward and backward pass."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import runs, toys
from tests.support.commands import cli, job
from trainctl.callbacks.monitors.flops import _Counter, known_peak


def flops_of_both_passes(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("layout", ["devices=1", pytest.param("devices=2 strategy=fsdp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("frozen", [False, True])
def test_mfu_is_the_steps_operations_over_the_devices_peak(layout, frozen):
    monitor = ["+callback=[speed]", "callback.speed.peak_flops=1e9"]
    cli("fit", *job(), *monitor, *layout.split(), *(["freeze=['0']"] if frozen else []), "output_dir=run")
    model = toys.mlp()
    model[0].requires_grad_(not frozen)
    per_sample = flops_of_both_passes(model, torch.ones(1, 6))
    devices = 1 if layout == "devices=1" else 2
    rates = runs.column("run", "speed/samples_per_second")
    expected = {step: rate * per_sample / (devices * 1e9) for step, rate in rates.items()}
    assert runs.column("run", "speed/mfu") == pytest.approx(expected, rel=1e-4)


def test_a_transformer_costs_six_operations_a_parameter_and_token_and_its_attention():
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = library.LlamaForCausalLM(library.LlamaConfig(num_hidden_layers=2, vocab_size=50, **sizes))
    with torch.no_grad(), _Counter() as counter:
        model(torch.zeros(1, 10, dtype=torch.long))
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert counter.flops == pytest.approx(10 * (6 * weights + 12 * 2 * 32 * 10), rel=1e-3)  # PaLM's appendix B


def test_there_is_no_mfu_where_the_peak_is_unknown():
    cli("fit", *job(), "+callback=[speed]", "output_dir=run")
    assert runs.column("run", "speed/step_seconds") and not runs.column("run", "speed/mfu")


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "amp_bf16", 989),
        ("NVIDIA H100 PCIe", "amp_bf16", 756),
        ("NVIDIA A100-SXM4-80GB", "fp32", 156),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "amp_bf16", None),
        ("NVIDIA L40", "amp_bf16", None),
        ("NVIDIA RTX A1000", "amp_fp16", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, precision, teraflops):
    assert known_peak(name, precision, tf32=True) == (teraflops and teraflops * 1e12)
