"""Deferred initialisation: building a model without holding its weights in memory.

While a model is built, a large tensor gets an address range but no memory. The operations that would fill it are
recorded, each with the state of its random number generator. `materialize` replays them for one block at a time, just
before that block is sharded.

So the weights are those that one process would get from the same seed, whatever the constructor does. Building on the
meta device and calling `reset_parameters` would draw other numbers, and lose a constructor's own initialisation.
"""

from __future__ import annotations

import gc
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trainctl.utils.errors import InputError

MIN_BYTES = 1 << 20
"""Smaller tensors are made at once."""

_MAX_OPERATIONS = 64  # a tensor that would take more to replay, such as one filled row by row, is made at once
_aten = torch.ops.aten
_OVERWRITES = (_aten.copy_, _aten.fill_, _aten.normal_, _aten.uniform_, _aten.zero_)
_COPIES = (_aten._to_copy, _aten.cat, _aten.clone, _aten.stack)
_EXPOSES_MEMORY = {"numpy", "tolist", "share_memory_", "__array__", "__dlpack__", "__reduce_ex__"}

_deferred: WeakKeyDictionary[UntypedStorage, _Operation] = WeakKeyDictionary()
"""The storages that hold no values yet, each with the last operation that wrote it."""
_borrowers: WeakKeyDictionary[UntypedStorage, WeakSet[_Input]] = WeakKeyDictionary()
"""Large ordinary storages, such as those of a memory-mapped file, with the recorded inputs that refer to them."""
_exposed: WeakSet[UntypedStorage] = WeakSet()
"""The storages that NumPy can write without torch knowing."""


@contextmanager
def deferring(enabled: bool = True) -> Iterator[None]:
    """Defer the large CPU tensors that the block creates. Until they are materialized, use them only in `guarded`."""
    if not enabled:
        yield
        return
    with _Recorder(defers_new=True), _ExposureGuard():
        yield


@contextmanager
def guarded() -> Iterator[None]:
    """Let the block read and write deferred tensors as if they held their values."""
    if not _deferred:
        yield
        return
    with _Recorder(defers_new=False), _ExposureGuard():
        yield


def is_deferring() -> bool:
    """Return whether this thread is inside `deferring` or `guarded`."""
    return any(isinstance(mode, _Recorder) for mode in _get_current_dispatch_mode_stack())


def materialize(tensors: Iterable[torch.Tensor]) -> None:
    """Give those of `tensors` that are deferred their values, in place."""
    for tensor in tensors:
        if (storage := _storage(tensor)) is not None:
            _fill(storage)


def materialize_all() -> None:
    """Give every deferred tensor that is still in use its values."""
    if _deferred:
        gc.collect()
    for storage in list(_deferred):
        _fill(storage)


class _Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Layout:
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def over(self, storage: UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.stride)


class _Input:
    """A tensor argument of a recorded operation, with the values that it had at that time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.layout = _Layout.of(tensor)
        self.writer = _deferred.get(storage)
        if self.writer:
            return
        self.tensor = tensor.detach()
        if tensor.nbytes < MIN_BYTES or storage in _exposed:
            self.take_copy()
        else:
            _borrowers.setdefault(storage, WeakSet()).add(self)

    def take_copy(self) -> None:
        self.tensor = self.tensor.clone()

    def values(self) -> torch.Tensor:
        return self.layout.over(self.writer.replay()) if self.writer else self.tensor


class _Operation:
    """A recorded call that makes a tensor, or changes its first argument in place."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function = function
        self._arguments = tree_map_only(torch.Tensor, _Input, (args, kwargs))
        self._default_dtype = torch.get_default_dtype()
        self._generator = kwargs.get("generator") or torch.default_generator
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self._generator_state = self._generator.get_state() if self.is_random else None
        inputs = [leaf for leaf in tree_leaves(self._arguments) if isinstance(leaf, _Input)]
        self.cost: int = 1 + sum(each.writer.cost for each in inputs if each.writer)

    def run(self) -> Any:
        """Make the call, which draws from the generator as it stands."""
        args, kwargs = tree_map_only(_Input, _Input.values, self._arguments)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            return self._function(*args, **kwargs)
        finally:
            torch.set_default_dtype(default_dtype)

    def replay(self) -> UntypedStorage:
        """Return a new storage with the values that the call left. No generator is changed."""
        if self._generator_state is None:
            return self.run().untyped_storage()
        state_now = self._generator.get_state()
        self._generator.set_state(self._generator_state)
        try:
            return self.run().untyped_storage()
        finally:
            self._generator.set_state(state_now)


class _Recorder(TorchDispatchMode):
    """Records what is written to deferred tensors, and computes their values for whatever reads them."""

    def __init__(self, defers_new: bool) -> None:
        super().__init__()
        self._defers_new = defers_new

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.lift_fresh.default and (storage := _storage(args[0])) is not None:  # as from `from_numpy`
            _exposed.add(storage)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        can_record = all(_storage(tensor) is not None for tensor in tensors)
        written = _written(func, args, kwargs)
        if can_record and len(written) == 1 and _is_in_place(func) and _storage(args[0]) in _deferred:
            return _write(func, args, kwargs)
        if can_record and not written and self._defers_new:
            return _create(func, args, kwargs)
        for tensor in written:
            _prepare_for_writing(tensor)
        return _call(func, args, kwargs)


class _ExposureGuard(TorchFunctionMode):
    """Materializes a tensor before one of the methods that reach its memory without an operation."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPOSES_MEMORY and (storage := _storage(args[0])) is not None:
            _prepare_for_writing(args[0])
            _exposed.add(storage)
        result = func(*args, **(kwargs or {}))
        if func is torch.asarray and args and isinstance(args[0], UntypedStorage):  # as safetensors maps its files
            _exposed.discard(result.untyped_storage())
        return result


def _create(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation that writes none of its arguments. If it makes one large tensor, return a deferred one."""
    operation = _Operation(function, args, kwargs)
    is_copy = function.overloadpacket in _COPIES and torch.device(kwargs.get("device") or "cpu").type == "cpu"
    if is_copy and _bytes_of(args) >= MIN_BYTES and operation.cost <= _MAX_OPERATIONS:
        # The meta device gives the result's layout, so weights in a file are not read before they are needed.
        meta_args = tree_map_only(torch.Tensor, _on_meta, args)
        result = function(*meta_args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        return _placeholder(result, operation) if result.numel() else operation.run()
    result = _call(function, args, kwargs)
    is_large = _storage(result) is not None and result.nbytes >= MIN_BYTES
    return _placeholder(result, operation) if is_large and operation.cost <= _MAX_OPERATIONS else result


def _write(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Record an operation that changes its first argument, which is deferred."""
    target = args[0]
    storage = target.untyped_storage()
    covers_storage = target.is_contiguous() and target.nbytes == storage.nbytes()
    reads_itself = any(_storage(leaf) is storage for leaf in tree_leaves(args[1:]))
    if function.overloadpacket in _OVERWRITES and covers_storage and not reads_itself:  # its past no longer matters
        as_bytes = {"dtype": torch.uint8, "device": torch.device("cpu")}
        _deferred[storage] = _Operation(_aten.empty.memory_format, ([storage.nbytes()],), as_bytes)
    operation = _Operation(function, args, kwargs)
    if operation.cost > _MAX_OPERATIONS:
        _fill(storage)
        return _call(function, args, kwargs)
    if operation.is_random:  # the generator must move on, as it would have
        operation.run()
    _deferred[storage] = operation
    return target


def _placeholder(template: torch.Tensor, operation: _Operation) -> torch.Tensor:
    """Return a tensor like `template`, in pages that take no memory until they are written."""
    pages = mmap.mmap(-1, template.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    _deferred[storage] = operation
    return _Layout.of(template).over(storage)


def _fill(storage: UntypedStorage) -> None:
    """Write a deferred storage's values into it. Any other is left as it is."""
    if (operation := _deferred.pop(storage, None)) is None:
        return
    with _disable_current_modes():
        if torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).max():
            raise InputError(
                "The model writes its weights from another thread or from compiled code, so they cannot be made "
                "block by block. Set distributed.deferred_init=false, and each rank builds the whole model first."
            )
        storage.copy_(operation.replay())


def _prepare_for_writing(tensor: torch.Tensor) -> None:
    """Make it safe to change a tensor's memory directly."""
    if (storage := _storage(tensor)) is None:
        return
    _fill(storage)
    with _disable_current_modes():
        for borrower in _borrowers.pop(storage, ()):
            borrower.take_copy()


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation now, on the values of its arguments."""
    args, kwargs = tree_map(_values, (args, kwargs))
    return function(*args, **kwargs)


def _values(argument: Any) -> Any:
    """Return a temporary tensor with the values of a deferred one. Anything else is returned as it is."""
    storage = _storage(argument)
    return _Input(argument).values() if storage is not None and storage in _deferred else argument


def _storage(value: Any) -> UntypedStorage | None:
    """Return the storage of a plain dense CPU tensor, and None for anything else."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) and not _is_plain_subclass(value):
        return None
    is_plain = value.is_cpu and value.layout is torch.strided and not value.is_quantized and not value.is_nested
    return value.untyped_storage() if is_plain else None


def _is_plain_subclass(value: Any) -> bool:
    """Return whether `value` is of a tensor class that holds its own values, unlike a sharded or a lazy one."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _written(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that an operation changes."""
    declared = function._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [
        given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(changed) if isinstance(leaf, torch.Tensor)]


def _is_in_place(function: Any) -> bool:
    name = function.overloadpacket.__name__
    return name.endswith("_") and not name.startswith("_")


def _bytes_of(args: tuple[Any, ...]) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
