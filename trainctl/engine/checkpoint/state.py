"""From a run in progress to the files of a checkpoint, and back."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainctl.distributed.shards import is_sharded, local, whole
from trainctl.engine.checkpoint.optimizer_state import OptimizerState
from trainctl.engine.setup import PreparedJob
from trainctl.engine.step import Step
from trainctl.engine.weights import eval_weights, fingerprint, load_trained
from trainctl.storage import tensors
from trainctl.storage.checkpoint import Checkpoint, describe_data
from trainctl.storage.files import to_yaml
from trainctl.storage.snapshots import Snapshots
from trainctl.utils.errors import RunError
from trainctl.utils.messages import log

FROZEN_APART_BYTES = 16_000_000
"""From this size, frozen parameters get files of their own, which checkpoints can then share."""


@dataclass
class Files:
    """A copy of what this rank has to write, which training can no longer change."""

    texts: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, tensors.Tensors] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        for name, text in self.texts.items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name, contents in self.arrays.items():
            tensors.write(contents, folder / name)


class CheckpointState:
    def __init__(self, prepared: PreparedJob, step: Step) -> None:
        self._prepared, self._state = prepared, prepared.state
        job, state, names = prepared.job, prepared.state, prepared.state.task.parameter_names()
        parts: dict[str, Any] = {
            "step": step,
            "precision": prepared.precision,
            "averages": state.task.averages,
            "data": job.data,
        }
        parts |= {
            f"optimizer.{name}".rstrip("."): OptimizerState(each, names) for name, each in state.optimizers.items()
        }
        parts |= {f"scheduler.{group['name']}": group["schedule"] for group in step.groups}
        for kind, named in (("algorithm", job.algorithms), ("callback", job.callbacks), ("logger", job.loggers)):
            parts |= {f"{kind}.{name}": part for name, part in named.items()}
        self._parts = {name: part for name, part in parts.items() if hasattr(part, "state_dict")}
        self._parts["loader"] = prepared.loaders
        self._own = {"metrics": step.metrics} if step.metrics else {}  # these differ from rank to rank
        self._carries = type(state.task).get_extra_state is not torch.nn.Module.get_extra_state
        self.code: dict[str, str] = {}
        """The digests of the project's modules, by path."""
        self._config, self._snapshots = to_yaml(job.config), Snapshots()
        self._placeholders = {name for name, value in self._float_buffers() if local(value).isnan().any()}
        # A model with adapters names what to save, and its config builds the rest again, unless load_weights gave it.
        self._base: dict[str, str] = {}
        if not job.initialise and (keys := getattr(state.model, "checkpoint_keys", lambda: None)()) is not None:
            self._base = {name: fingerprint(value) for name, value in self._frozen().items() if name not in keys}

    def rehearse(self) -> None:
        """State that cannot be saved should fail now, not at the first checkpoint."""
        for name, part in self._parts.items():
            tensors.split(part.state_dict(), name, {})

    def reservation(self) -> Callable[[], None]:
        """Work for the background, which readies memory so that the first save is as short as later ones."""
        state, strategy = self._state, self._prepared.strategy
        found = [value for name, value in state.model.state_dict().items() if name not in self._base]
        for optimizer in () if state.settings.checkpoint.weights_only else state.optimizers.values():
            found += [value for each in optimizer.state.values() if isinstance(each, dict) for value in each.values()]
        kinds = [(each.shape, each.dtype) for each in found if isinstance(each, torch.Tensor) and not each.is_sparse]
        return partial(self._snapshots.reserve, [] if strategy.rank or strategy.sharded else kinds)

    def files(self, full: bool, scored: bool = True, done: bool = False, evaluated: bool = False) -> Files:
        """Every rank calls this, once the files before are written. Unless sharded, only rank 0 gets anything."""
        state, strategy, files = self._state, self._prepared.strategy, Files()
        self._refuse_nonfinite()
        own = strategy.gather(self._own_state()) if full else []
        if strategy.rank and not strategy.sharded:
            return files

        self._snapshots.begin()
        trained, averaged = state.model.state_dict(), eval_weights(self._prepared.job.algorithms.values())
        frozen = self._frozen()
        base = {name: mark for name, mark in self._base.items() if name in frozen and fingerprint(frozen[name]) == mark}
        trained, averaged = ({name: each[name] for name in each if name not in base} for each in (trained, averaged))
        weights = {name: value for name, value in (trained | averaged).items() if isinstance(value, torch.Tensor)}
        apart = frozen.keys() & weights.keys()
        self._add_tensors(files, "model", weights, apart if _size(weights, apart) >= FROZEN_APART_BYTES else ())
        extra = {
            "model": {name: value for name, value in trained.items() if name not in weights},
            "task": {name: value for name, value in state.task.state_dict().items() if not name.startswith("model.")},
        }
        if any(extra.values()):
            self._add_tree(files, "extra", extra)
        if full:
            parts = {name: part.state_dict() for name, part in self._parts.items()}
            self._add_tree(
                files, "state", parts | {"trained_weights": {name: trained[name] for name in averaged}, "ranks": own}
            )

        self._snapshots.end()
        progress = {
            "code": self.code,
            "clock": state.clock.state_dict(),
            "epochs": state.clock.elapsed("ep"),
            "max_duration": str(state.settings.max_duration),
            "scored": scored,
            "evaluated": evaluated,
            "done": done,
            "stop_reason": state.stop_reason,
            "metrics": state.metrics,
            "ranking": state.ranking.state_dict(),
            "layout": self._layout(),
            **({"base": base} if base else {}),
        }
        files.texts["progress.json"] = json.dumps(progress, indent=2, default=float) + "\n"
        files.texts["config.yaml"] = self._config
        files.texts["data.json"] = describe_data(state.info)
        return Files({}, files.arrays) if strategy.rank else files

    def restore(self, checkpoint: Checkpoint) -> None:
        state, strategy, progress = self._state, self._prepared.strategy, checkpoint.progress
        saved = checkpoint.state() if checkpoint.full else {"trained_weights": {}, "ranks": []}
        load_trained(state.task, checkpoint, checkpoint.weights() | saved["trained_weights"])
        state.clock.load_state_dict(progress["clock"])
        state.ranking.load_state_dict(progress["ranking"])
        state.metrics.update(progress["metrics"])
        for name, part in self._parts.items():
            if name in saved and _target(checkpoint.config, name) == _target(self._prepared.job.config, name):
                part.load_state_dict(saved[name])
        if len(saved["ranks"]) == strategy.size:
            own = saved["ranks"][strategy.rank]
            for name in own.keys() & self._own.keys():
                self._own[name].load_state_dict(own[name])
            if self._carries:
                state.task.set_extra_state(own["task"])
        if progress["layout"] != (layout := self._layout()):
            before = ", ".join(
                f"{key} {value}" for key, value in progress["layout"].items() if layout.get(key) != value
            )
            log.info(f"The checkpoint was made with {before}, so from here the numbers may round differently.")

    def _layout(self) -> dict[str, Any]:
        device, strategy = self._state.device.type, self._prepared.strategy
        threads = {"threads": torch.get_num_threads()} if device == "cpu" else {}
        return {
            "device": device,
            "ranks": strategy.size,
            "strategy": strategy.name,
            "torch": str(torch.__version__),
        } | threads

    def _own_state(self) -> dict[str, Any]:
        own = {name: part.state_dict() for name, part in self._own.items()}
        if self._carries:
            own["task"] = self._state.task.get_extra_state()
        found: tensors.Tensors = {}
        plain = tensors.split(own, "task", found)
        return tensors.join(plain, {name: tensors.snapshot(tensor) for name, tensor in found.items()})

    def _add_tree(self, files: Files, stem: str, tree: dict[str, Any]) -> None:
        found: tensors.Tensors = {}
        plain = {name: tensors.split(part, name, found) for name, part in tree.items()}
        files.texts[f"{stem}.json"] = json.dumps(plain) + "\n"
        self._add_tensors(files, stem, found)

    def _add_tensors(self, files: Files, stem: str, found: tensors.Tensors, apart: Collection[str] = ()) -> None:
        """A sharded run deals whole tensors out to its ranks, so the files open on any layout."""
        strategy = self._prepared.strategy
        if not strategy.sharded and not apart:
            files.arrays[f"{stem}.safetensors"] = {name: self._snapshots.take(each) for name, each in found.items()}
            return
        writers, index = strategy.size if strategy.sharded else 1, {}
        groups = [[name for name in found if (name in apart) == kind] for kind in (False, True)[: 1 + bool(apart)]]
        count = writers * len(groups)
        for number, group in enumerate(groups):
            names = [f"{stem}-{number * writers + rank + 1:05}-of-{count:05}.safetensors" for rank in range(writers)]
            loads, mine = [0] * writers, files.arrays.setdefault(names[strategy.rank], {})
            for name in group:
                # What is not sharded may exist on rank 0 alone, such as a logger's state.
                owner = loads.index(min(loads)) if is_sharded(found[name]) else 0
                loads[owner] += _size(found, [name]) if is_sharded(found[name]) else 0
                index[name], gathered = names[owner], whole(found[name])
                if owner == strategy.rank:
                    mine[name] = self._snapshots.take(gathered)
        if stem == "model":
            listing = {"metadata": {"total_size": _size(found, found)}, "weight_map": index}
            files.texts["model.safetensors.index.json"] = json.dumps(listing, indent=2) + "\n"

    def _frozen(self) -> tensors.Tensors:
        parameters = self._state.model.named_parameters(remove_duplicate=False)
        return {name: value for name, value in parameters if not value.requires_grad}

    def _float_buffers(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, value) for name, value in self._state.task.named_buffers() if value.is_floating_point()]

    @torch.no_grad()
    def _refuse_nonfinite(self) -> None:
        """The last step's loss was finite, but its gradient may not have been."""
        task = self._state.task
        sums = {
            name: (local(value).sum(dtype=torch.promote_types(value.dtype, torch.float32)), value.requires_grad)
            for name, value in task.named_parameters()
        }
        # What is not trained may be a mask, and hold infinity on purpose.
        checks = {name: total.isfinite() if trained else ~total.isnan() for name, (total, trained) in sums.items()}
        checks |= {
            name: ~value.isnan().any() for name, value in self._float_buffers() if name not in self._placeholders
        }
        flags = torch.stack(list(checks.values())).tolist() if checks else []
        own = [name for name, finite in zip(checks, flags, strict=True) if not finite]
        if bad := [name for rank in self._prepared.strategy.gather(own) for name in rank]:
            raise RunError(
                f"{bad[0].removeprefix('model.')} is not finite after step {self._state.clock.step}, so that "
                "step is not saved. Lower the learning rate, or set grad_clip.threshold."
            )


def _size(found: tensors.Tensors, names: Collection[str]) -> int:
    return sum(found[name].numel() * found[name].element_size() for name in names)


def _target(config: dict[str, Any], part: str) -> Any:
    """What the config builds for a part. One that has been swapped for another kind starts afresh."""
    group, _, name = part.partition(".")
    node = config.get(group) if group in ("scheduler", "algorithm", "callback", "logger") else None
    if group != "scheduler" and isinstance(node, dict):
        node = node.get(name)
    return node.get("_target_") if isinstance(node, dict) else None
