"""Answers in place of the CUDA driver: one H100, with all its memory free."""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from tests.support.fake_cuda.backward import backward

_MEMORY = 80 << 30
_ANSWERS = {
    "torch.cuda.device_count": 1,
    "torch.cuda.is_available": True,
    "torch.cuda.set_device": None,
    "torch.cuda.synchronize": None,
    "torch.cuda.get_device_name": "Fake H100",
    "torch.cuda.get_device_capability": (9, 0),
    "torch.cuda.is_bf16_supported": True,
    "torch.cuda.is_current_stream_capturing": False,
    "torch.cuda.mem_get_info": (_MEMORY, _MEMORY),
    "torch.cuda.amp.common.amp_definitely_not_available": False,
}


@contextmanager
def pretend_driver():
    with ExitStack() as stack:
        for name, answer in _ANSWERS.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(mock.patch("torch.cuda.default_generators", [torch.Generator()]))
        stack.enter_context(mock.patch("torch.Tensor.backward", backward))
        stack.enter_context(mock.patch("torch.Tensor.pin_memory", lambda tensor: tensor))
        stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention))
        stack.enter_context(mock.patch.object(torch._VF, "lstm", _lstm))
        stack.enter_context(mock.patch("torch.nn.RNNBase.flatten_parameters"))
        if find_spec("transformers"):
            # It spares a fake tensor the checks that read a mask's values, which would hide those waits.
            stack.enter_context(mock.patch("transformers.utils.import_utils.is_fake_tensor", return_value=False))
        yield


def _lstm(*arguments):
    """Torch's own cells in place of cuDNN's, which need the driver. As those do, they take fp16 under any autocast."""
    if torch.is_autocast_enabled("cuda"):
        arguments = tree_map_only(torch.Tensor, lambda each: each.half() if each.is_cuda else each, arguments)
    torch.backends.cudnn.enabled = False
    try:
        with torch.autocast("cuda", enabled=False):
            return torch.lstm(*arguments)
    finally:
        torch.backends.cudnn.enabled = True


def _attention(queries, keys, values, attn_mask=None, *options, **named_options):
    """The same shapes and devices. Torch would ask the driver which kernel to take."""
    repeats = queries.shape[1] // keys.shape[1]
    if repeats > 1:
        keys, values = keys.repeat_interleave(repeats, 1), values.repeat_interleave(repeats, 1)
    scores = queries @ keys.mT
    return (scores if attn_mask is None else scores + attn_mask) @ values
