"""The dispatch mode that fakes whatever touches CUDA, and notes the operations and the waits."""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_TORCH = Path(torch.__file__).parent
_WITHOUT_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "is_", "set_", "sym_")
# Fake tensors cannot run these, so only their arguments are checked.
_FUSED = ("_fused_sgd_", "_fused_adam", "_amp_")
_FALSE_IN = ("causality.py", "generalized_rcnn.py")  # where true means a fault
# The size of their result depends on the values, so the host has to read it.
_SIZED_BY_VALUES = (aten.nonzero.default, aten.bincount.default, aten.masked_select.default)


class Operation(NamedTuple):
    name: str
    dtype: torch.dtype | None
    place: str


class FakeCuda(FakeTensorMode):
    avoid_device_init = True

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.recording = False
        self.waits = Counter()
        self.operations = []
        self._nested = False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in _SIZED_BY_VALUES and isinstance(arguments[0], FakeTensor):
            return self._sized_by_values(function, arguments, options)
        if function.name() == "torchvision::nms":
            return self._sized_by_values(function, arguments, options)
        if self._nested or function.namespace != "aten":
            return super().__torch_dispatch__(function, types, arguments, options)
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        target = torch.device(options.get("device") or "cpu")
        if target.type != "cuda" and not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return function(*arguments, **options)

        if self.recording:
            self._record(function, arguments, options, tensors)
        if function is aten._local_scalar_dense.default:
            return _any_value(arguments[0].dtype)
        if function is aten.equal.default:
            return _any_value(torch.bool)
        if _copies_to_host(function, arguments, options):
            return _on_host(function, arguments, options)
        if function.__name__.startswith(_FUSED):
            return _check_fused(function, arguments, tensors)
        self._nested = True
        try:
            return super().__torch_dispatch__(function, types, arguments, options)
        finally:
            self._nested = False

    def _sized_by_values(self, function, arguments, options):
        """The result has the size that it would have if every value were 1."""
        if self.recording and not self._nested:
            self.waits[_caller()] += 1
        with unset_fake_temporarily():
            ones = tree_map_only(FakeTensor, lambda each: torch.ones(each.shape, dtype=each.dtype), arguments)
            result = function(*ones, **options)
            return FakeTensor(self, result.to("meta"), arguments[0].fake_device)

    def _record(self, function, arguments, options, tensors):
        name = function.overloadpacket.__name__
        if function.is_view or name.startswith(_WITHOUT_KERNEL):
            return
        place = _caller()
        if _waits(function, arguments, options):
            self.waits[place] += 1
        launch = Operation(name, tensors[0].dtype if tensors else None, place)
        self.operations += [launch] * _kernels(name, arguments)


def _caller():
    """The innermost function outside this harness and torch, whose loss scaler counts as outside."""
    frame = sys._getframe()
    while True:
        path = Path(frame.f_code.co_filename)
        if path.name == "grad_scaler.py" or not (path.is_relative_to(_TORCH) or path.parent.name == "fake_cuda"):
            return f"{path.name}:{frame.f_code.co_qualname.partition('.<')[0]}"
        frame = frame.f_back


def _waits(function, arguments, options):
    if function is aten._local_scalar_dense.default or function is aten.equal.default:
        return True
    if function is aten._to_copy.default:
        moves = torch.device(options.get("device") or arguments[0].device).type != arguments[0].device.type
        return moves and not options.get("non_blocking")
    if function is aten.copy_.default:
        non_blocking = arguments[2] if len(arguments) > 2 else options.get("non_blocking")
        return arguments[0].device.type != arguments[1].device.type and not non_blocking
    if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        indices = [index for index in arguments[1] if index is not None]
        return any(index.dtype is torch.bool or (index.is_cpu and index.ndim) for index in indices)
    return torch.Tag.dynamic_output_shape in function.tags


def _kernels(name, arguments):
    """An operation on lists is one kernel only if they have one type, and the same strides side by side."""
    if not name.startswith("_foreach_"):
        return 1
    lists = [each for each in arguments if isinstance(each, list | tuple) and isinstance(each[0], torch.Tensor)]
    typed = [[each] for each in lists] if name == "_foreach_copy_" else [lists]
    one_type = all(len({tensor.dtype for each in group for tensor in each}) == 1 for group in typed)
    return 1 if one_type and _same_layout(lists) else len(lists[0])


def _same_layout(lists):
    def layout(tensor):
        return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]

    return all(layout(first) == layout(other) for first, *others in zip(*lists, strict=True) for other in others)


def _any_value(dtype):
    """What a read gives: a value with which the job goes on."""
    if dtype is torch.bool:
        return not _caller().startswith(_FALSE_IN)
    return 1.0 if dtype.is_floating_point else 1


def _copies_to_host(function, arguments, options):
    if function is aten._to_copy.default:
        return torch.device(options.get("device") or "cuda").type == "cpu"
    return function is aten.copy_.default and not isinstance(arguments[0], FakeTensor)


def _on_host(function, arguments, options):
    if function is aten.copy_.default:
        return arguments[0].fill_(1)
    return torch.ones(arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype)


def _check_fused(function, arguments, tensors):
    assert all(tensor.is_cuda for tensor in tensors), f"{function} got a tensor that is not on the device"
    if function.__name__.startswith("_fused"):
        assert _same_layout([each for each in arguments[:3] if each]), f"{function} got tensors of different strides"
    return arguments[0] if function.__name__.startswith("_amp_update") else None
