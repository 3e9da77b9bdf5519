"""Starting a model from weights that were trained elsewhere, and may fit it only in part."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainctl.core.info import DataInfo
from trainctl.models.named_rows import match_rows
from trainctl.models.parts import head_parameters, require_matching
from trainctl.models.weight_files import SavedWeights, read_weights
from trainctl.models.weight_names import Weights, aligned, shape, summarised
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_LEAST_SHARE = 0.25


class LoadWeights:
    """Call it with a model. `skip` has patterns of parts to leave new; `rename` maps prefixes in the file to ours."""

    def __init__(self, path: Path | str, skip: Iterable[str] = (), rename: Mapping[str, str] | None = None) -> None:
        self.path, self.skip, self.rename = path, list(skip), dict(rename or {})
        self._opened: SavedWeights | None = None

    def open(self) -> SavedWeights:
        """Calling this early shows a bad file before any data is read."""
        try:
            self._opened = self._opened or read_weights(self.path)
        except InputError as error:
            raise InputError(f"'load_weights': {error}") from None
        return self._opened

    def lend_preprocessing(self, model: nn.Module) -> None:
        """Have the model ask for the pixels that the weights were trained on, where those were a pretrained model's."""
        saved = self.open()
        if saved.config.get("model", {}).get("pretrained") and not hasattr(model, "preprocessing"):
            model.preprocessing = saved.info.preprocessing  # type: ignore[assignment]

    def __call__(self, model: nn.Module, info: DataInfo | None = None) -> None:
        """Load the weights. With the `info` of the job's data, rows are matched by token and by class."""
        saved = self.open()
        self._opened = None
        own = model.state_dict(keep_vars=True)
        source, renaming = aligned(saved.tensors, own, self.rename)
        source, matched = match_rows(model, source, saved.info, info or DataInfo())
        match = _Match(model, own, source, self.skip)
        match.require_sound(self.path)
        entries = OrderedDict(match.loaded)
        entries._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]  # else layers assume an old format
        model.load_state_dict(entries, strict=False)

        how = f", reading {renaming}" if renaming else ""
        log.info(f"Loaded {len(match.loaded):,} of the model's {len(own):,} tensors from {self.path}{how}.")
        match.report()
        for line in matched:
            log.info(f"  {line}")


class _Match:
    """What becomes of each entry, once the file's names are the model's."""

    def __init__(self, model: nn.Module, own: Weights, source: Weights, skip: list[str]) -> None:
        self._own, self._source = own, source
        tensors = {value: name for name, value in own.items() if isinstance(value, torch.Tensor)}
        self._skipped = self._names(
            {item for pattern in skip for item in require_matching(pattern, tensors, model, "load_weights.skip")}
        )
        self._head = self._names(head_parameters(model))
        shared = [name for name in own if name in source and name not in self._skipped]
        self._misfits = [name for name in shared if not _fits(model, name, own[name], source[name])]
        # A bias is of no use without its weight. What the model holds directly, such as a class token, stands alone.
        resized = {_module(name) or name for name in self._misfits}
        self.loaded = {name: source[name] for name in shared if (_module(name) or name) not in resized}

    def require_sound(self, path: object) -> None:
        """A file may fill a small part of the model, or the model use a small part of the file, but not both."""
        own, source = self._own, self._source
        ignored = self._skipped | self._head if own.keys() - self._skipped - self._head else self._skipped

        def size(weights: Weights) -> int:
            return sum(value.numel() for name, value in weights.items() if name not in ignored and shape(value))

        if size(self.loaded) < max(1, _LEAST_SHARE * min(size(own), size(source))):
            why = (
                f"{self._shapes(self._misfits[0])}. Is it the same model, with the same options?"
                if self._misfits
                else f"Its names are like {abridge(list(source)[:2])}, and the model's like {abridge(list(own)[:2])}. "
                "If only their beginnings differ, set load_weights.rename."
            )
            count = f"{len(self.loaded):,} of {len(own):,} tensors"
            raise InputError(f"'load_weights': next to nothing in {path} fits the model ({count}). {why}")
        for name, value in self.loaded.items():
            if isinstance(own[name], nn.Parameter) and not value.to(own[name].dtype).isfinite().all():
                raise InputError(f"'load_weights': {name} in {path} is not finite. Use an earlier checkpoint.")

    def report(self) -> None:
        own, source = self._own, self._source
        filled = {id(own[name]) for name in self.loaded}  # a file holds tied weights under only one of their names
        new = [name for name in own if id(own[name]) not in filled and not name.endswith("num_batches_tracked")]
        for label, names, among in (
            ("new", new, own),
            ("unused", [name for name in source if name not in own], source),
        ):
            if names:
                log.info(f"  {label} ({len(names):,}): {summarised(names, among)}")
        if heads := [name for name in self._misfits if name in self._head]:
            log.info(f"  The head has another size, so it is initialised anew: {self._shapes(heads[0])}.")
        if others := [name for name in self._misfits if name not in self._head]:
            log.warning(
                f"'load_weights': outside the head, {len(others):,} of the tensors have another shape, so their "
                f"layers start at random. Is it the same model? {self._shapes(others[0])}."
            )

    def _names(self, tensors: set[Any]) -> set[str]:
        return {name for name, value in self._own.items() if isinstance(value, torch.Tensor) and value in tensors}

    def _shapes(self, name: str) -> str:
        return f"{name} is {shape(self._source[name])} in the file and {shape(self._own[name]) or 'not'} in the model"


def _fits(model: nn.Module, name: str, own: Any, given: Any) -> bool:
    if not isinstance(own, torch.Tensor) or not isinstance(given, torch.Tensor):
        return isinstance(own, torch.Tensor) == isinstance(given, torch.Tensor)
    if not is_lazy(own):
        return own.shape == given.shape
    # A lazy layer takes any shape that it is given, though it knows how many outputs it should have.
    layer = model.get_submodule(_module(name))
    outputs = getattr(layer, "out_features", None) or getattr(layer, "out_channels", None)
    return outputs is None or getattr(layer, "transposed", False) or given.shape[:1] == (outputs,)


def _module(name: str) -> str:
    return name.rpartition(".")[0]
