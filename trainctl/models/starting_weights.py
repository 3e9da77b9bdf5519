"""Starting a model from weights that were trained elsewhere, and may fit it only in part."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainctl.core.info import DataInfo
from trainctl.distributed.shards import fingerprint
from trainctl.models.named_rows import match_rows
from trainctl.models.parts import head_parameters, require_matching
from trainctl.models.saved_adapters import (
    fit_to_adapters,
    require_adapters_loaded,
    require_same_added_tokens,
    rescale_adapters,
)
from trainctl.models.weight_files import SavedWeights, read_weights
from trainctl.models.weight_names import Weights, align_names, shape, summarise_names
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_MIN_LOADED_FRACTION = 0.25


class LoadWeights:
    """A callable that loads saved weights into a model, as the key `load_weights` asks.

    Args:
        path: A run, a checkpoint, a weights file, or a folder written by `save_pretrained`.
        skip: Patterns of the parts that keep their fresh initialisation.
        rename: A mapping from prefixes in the file to prefixes in the model.
    """

    def __init__(self, path: Path | str, skip: Iterable[str] = (), rename: Mapping[str, str] | None = None) -> None:
        self.path = path
        self.skip = list(skip)
        self.rename = dict(rename or {})
        self._opened: SavedWeights | None = None

    def open(self) -> SavedWeights:
        """Read the weights, once. Calling this early reports a bad file before any data is read."""
        try:
            self._opened = self._opened or read_weights(self.path)
        except InputError as error:
            raise InputError(f"'load_weights': {error}") from None
        return self._opened

    def lend_preprocessing(self, model: nn.Module) -> None:
        """Give the model the saved run's preprocessing, if that run took it from a pretrained model."""
        saved = self.open()
        if saved.config.get("model", {}).get("pretrained") and not hasattr(model, "preprocessing"):
            model.preprocessing = saved.info.preprocessing  # type: ignore[assignment]

    def __call__(self, model: nn.Module, info: DataInfo | None = None) -> None:
        """Load the weights. With the `info` of the job's data, rows are matched by token and by class."""
        saved = self.open()
        self._opened = None
        target = model.state_dict(keep_vars=True)
        source, renaming = align_names(saved.tensors, target, self.rename)
        source = _converted(model, source)
        info = info or DataInfo()
        require_same_added_tokens(source, saved.info, info)
        source, matched = match_rows(model, source, saved.info, info)
        source = rescale_adapters(model, source, saved.config.get("model", {}).get("lora"))
        match = _Match(model, target, fit_to_adapters(model, source), self.skip, saved.base)
        match.require_valid(self.path)
        entries = OrderedDict(match.loaded)
        # Without the metadata, layers assume an old format.
        entries._metadata = getattr(target, "_metadata", None)  # type: ignore[attr-defined]
        model.load_state_dict(entries, strict=False)
        if hasattr(model, "checkpoint_keys"):  # its config can no longer build what has been loaded
            model.checkpoint_keys = partial(set, model.checkpoint_keys() | match.filled())  # type: ignore[assignment,operator]

        how = f", reading {renaming}" if renaming else ""
        how += ", on the same base model" if saved.base else ""
        log.info(f"Loaded {len(match.loaded):,} of the model's {len(target):,} tensors from {self.path}{how}.")
        match.report()
        for line in matched:
            log.info(f"  {line}")


class _Match:
    """The outcome for each entry of a state dict: loaded, skipped, or of another shape.

    Args:
        model: The model to load into.
        target: Its state dict, with the parameters themselves as values.
        source: The saved tensors, already under the model's names.
        skip: Patterns of the parts not to load.
        base: If `source` is only adapters, the fingerprints of the weights that they were trained on, by name.
    """

    def __init__(
        self, model: nn.Module, target: Weights, source: Weights, skip: list[str], base: Mapping[str, str]
    ) -> None:
        self._base = set(base)
        self._other_base = [name for name in base if name in target and fingerprint(target[name]) != base[name]]
        self._target = target
        self._source = source
        tensors = {value: name for name, value in target.items() if isinstance(value, torch.Tensor)}
        self._skipped = self._names(
            {item for pattern in skip for item in require_matching(pattern, tensors, model, "load_weights.skip")}
        )
        self._head = self._names(head_parameters(model))
        shared = [name for name in target if name in source and name not in self._skipped]
        self._mismatched = [name for name in shared if not _fits(model, name, target[name], source[name])]
        # A bias is of no use without its weight. What the model holds directly, such as a class token, stands alone.
        resized = {_module(name) or name for name in self._mismatched}
        self.loaded = {name: source[name] for name in shared if (_module(name) or name) not in resized}

    def require_valid(self, path: object) -> None:
        """Raise `InputError` if too little fits, or if a weight is not finite.

        A file may fill a small part of the model, or the model use a small part of the file, but not both.
        """
        target = self._target
        source = self._source
        if self._other_base:
            raise InputError(
                f"'load_weights': {path} holds adapters for another base model, which differs from this job's in "
                f"{abridge(self._other_base, 2)}. Give 'model' the name and the settings that it has there."
            )
        require_adapters_loaded(source, [*self._mismatched, *(name for name in source if name not in target)])
        has_body = bool(target.keys() - self._skipped - self._head)
        ignored = self._skipped | self._head if has_body else self._skipped

        def size(weights: Weights) -> int:
            return sum(value.numel() for name, value in weights.items() if name not in ignored and shape(value))

        if size(self.loaded) < max(1, _MIN_LOADED_FRACTION * min(size(target), size(source))):
            if self._mismatched:
                hint = f"{self._shapes(self._mismatched[0])}. Is it the same model, with the same options?"
            else:
                hint = (
                    f"Its names are like {abridge(list(source)[:2])}, and the model's like "
                    f"{abridge(list(target)[:2])}. If only their beginnings differ, set load_weights.rename."
                )
            count = f"{len(self.loaded):,} of {len(target):,} tensors"
            raise InputError(f"'load_weights': almost nothing in {path} fits the model ({count}). {hint}")
        for name, value in self.loaded.items():
            if isinstance(target[name], nn.Parameter) and not value.to(target[name].dtype).isfinite().all():
                raise InputError(f"'load_weights': {name} in {path} is not finite. Use an earlier checkpoint.")

    def filled(self) -> set[str]:
        """Return the names of the loaded entries, and of those tied to them, which a file holds only once."""
        loaded = {id(self._target[name]) for name in self.loaded}
        return {name for name, value in self._target.items() if id(value) in loaded}

    def report(self) -> None:
        """Log which tensors are new, unused or of another shape."""
        target = self._target
        source = self._source
        known = self.filled() | self._base
        new = [name for name in target if name not in known and not name.endswith("num_batches_tracked")]
        unused = [name for name in source if name not in target]
        if new:
            log.info(f"  new ({len(new):,}): {summarise_names(new, target)}")
        if unused:
            log.info(f"  unused ({len(unused):,}): {summarise_names(unused, source)}")
        if heads := [name for name in self._mismatched if name in self._head]:
            log.info(f"  The head has another size, so it is newly initialised: {self._shapes(heads[0])}.")
        if others := [name for name in self._mismatched if name not in self._head]:
            log.warning(
                f"'load_weights': outside the head, {len(others):,} of the tensors have another shape, so their "
                f"layers start at random. Is it the same model? {self._shapes(others[0])}."
            )

    def _names(self, tensors: set[Any]) -> set[str]:
        """Return every state-dict key of the given tensors."""
        return {name for name, value in self._target.items() if isinstance(value, torch.Tensor) and value in tensors}

    def _shapes(self, name: str) -> str:
        return (
            f"{name} is {shape(self._source[name])} in the file and {shape(self._target[name]) or 'not'} in the model"
        )


def _converted(model: nn.Module, source: Weights) -> Weights:
    """Let each module with a `convert_saved` method, which surgery has put in a layer's place, convert its tensors."""
    source = dict(source)
    for name, module in model.named_modules():
        if convert := getattr(module, "convert_saved", None):
            prefix = f"{name}." if name else ""
            own = {key.removeprefix(prefix): source.pop(key) for key in list(source) if key.startswith(prefix)}
            source |= {f"{prefix}{key}": value for key, value in convert(own).items()}
    return source


def _fits(model: nn.Module, name: str, target: Any, saved: Any) -> bool:
    """Return whether the saved value can be loaded into the model's entry `name`."""
    if not isinstance(target, torch.Tensor) or not isinstance(saved, torch.Tensor):
        return isinstance(target, torch.Tensor) == isinstance(saved, torch.Tensor)
    if not is_lazy(target):
        return target.shape == saved.shape
    # A lazy layer takes any shape that it is given, though it knows how many outputs it should have.
    layer = model.get_submodule(_module(name))
    outputs = getattr(layer, "out_features", None) or getattr(layer, "out_channels", None)
    return outputs is None or getattr(layer, "transposed", False) or saved.shape[:1] == (outputs,)


def _module(name: str) -> str:
    return name.rpartition(".")[0]
