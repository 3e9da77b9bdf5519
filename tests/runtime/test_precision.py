"""What `precision=auto` and `amp_auto` choose on a CPU."""

import pytest
import torch

from tests.support import runs
from tests.support.commands import cli, job


@pytest.mark.parametrize(
    ("asked", "has_bf16", "expected"),
    [("amp_auto", True, "amp_bf16"), ("amp_auto", False, "fp32"), ("auto", True, "fp32")],
)
def test_only_amp_auto_takes_bf16_and_only_where_it_is_native(monkeypatch, asked, has_bf16, expected):
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert f"), {expected}" in cli("fit", *job(), f"precision={asked}", "output_dir=chosen").err
    cli("fit", *job(), f"precision={expected}", "output_dir=named")
    runs.assert_same_ending("chosen", "named")
