"""Turning a run in progress into the files of a checkpoint, and back."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainctl.distributed.shards import fingerprint, is_sharded_by_rows, local, whole
from trainctl.engine.checkpoint.optimizer_state import OptimizerState
from trainctl.engine.setup import PreparedJob
from trainctl.engine.step import Step
from trainctl.engine.weights import eval_weights, load_trained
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
    """What a save has to write. `texts` and `arrays` are rank 0's, and are copies that training cannot change."""

    texts: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, tensors.Tensors] = field(default_factory=dict)
    shards: dict[str, tensors.Tensors] = field(default_factory=dict)
    """The sharded tensors themselves, by the start of their files' names. They must be written before the next step."""
    frozen: set[str] = field(default_factory=set)
    """The names of the weights that get files of their own."""

    def write(self, folder: Path) -> None:
        for name, text in self.texts.items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name, contents in self.arrays.items():
            tensors.write(contents, folder / name)


class CheckpointState:
    """Everything in a run that a checkpoint holds: the weights, the clock, and each part's `state_dict`."""

    def __init__(self, prepared: PreparedJob, step: Step) -> None:
        self._job = prepared.job
        self._state = prepared.state
        self._strategy = prepared.strategy
        job = prepared.job
        state = prepared.state
        names = prepared.state.task.parameter_names()
        parts: dict[str, Any] = {
            "step": step,
            "precision": prepared.precision,
            "averages": state.task.averages,
            "data": job.data,
        }
        for name, optimizer in state.optimizers.items():
            parts[f"optimizer.{name}".rstrip(".")] = OptimizerState(optimizer, names)
        parts |= {f"scheduler.{group['name']}": group["schedule"] for group in step.groups}
        for kind, named in (("algorithm", job.algorithms), ("callback", job.callbacks), ("logger", job.loggers)):
            parts |= {f"{kind}.{name}": part for name, part in named.items()}
        self._parts = {name: part for name, part in parts.items() if hasattr(part, "state_dict")}
        self._parts["loader"] = prepared.loaders
        self._per_rank_parts = {"metrics": step.metrics} if step.metrics else {}
        self._has_extra_state = type(state.task).get_extra_state is not torch.nn.Module.get_extra_state
        self.code: dict[str, str] = {}
        """The digests of the project's modules, by path."""
        self._config = to_yaml(job.config)
        self._snapshots = Snapshots()
        # A buffer that holds NaN from the start is a placeholder, and no sign of divergence.
        self._nan_buffers = {name for name, value in self._float_buffers() if local(value).isnan().any()}
        # A model with adapters names what to save, and its config builds the rest again.
        self._base: dict[str, str] = {}
        keys = getattr(state.model, "checkpoint_keys", lambda: None)()
        if keys is not None:
            self._base = {name: fingerprint(value) for name, value in self._frozen().items() if name not in keys}

    def validate(self) -> None:
        """Raise now, and not at the first checkpoint, if a part's state cannot be saved."""
        for name, part in self._parts.items():
            tensors.split(part.state_dict(), name, {})

    def reservation(self) -> Callable[[], None]:
        """Return a background job that allocates the snapshot's memory, so that the first save is as fast as others."""
        state = self._state
        values = [value for name, value in state.model.state_dict().items() if name not in self._base]
        if not state.settings.checkpoint.weights_only:
            for optimizer in state.optimizers.values():
                for parameter_state in optimizer.state.values():
                    if isinstance(parameter_state, dict):
                        values += parameter_state.values()
        dense = [value for value in values if isinstance(value, torch.Tensor) and not value.is_sparse]
        specs = [(tensor.shape, tensor.dtype) for tensor in dense]
        return partial(self._snapshots.reserve, [] if self._strategy.rank or self._strategy.sharded else specs)

    def files(self, full: bool, eval_done: bool = True, done: bool = False, evaluated: bool = False) -> Files:
        """Copy the run's state into the files that this rank has to write. Unless sharded, only rank 0 has any.

        Every rank must call this, and only once the previous checkpoint's files are written.

        Args:
            full: Whether to include what a resume needs, besides the weights.
            eval_done: False if the step's evaluation was interrupted.
            done: Whether this is the run's last step.
            evaluated: Whether this step was evaluated.
        """
        state = self._state
        strategy = self._strategy
        files = Files()
        self._refuse_nonfinite()
        rank_states = strategy.gather(self._rank_state()) if full else []
        if strategy.rank and not strategy.sharded:
            return files

        self._snapshots.begin()
        trained = state.model.state_dict()
        averaged = eval_weights(self._job.algorithms.values())
        frozen = self._frozen()
        base = {
            name: expected
            for name, expected in self._base.items()
            if name in frozen and fingerprint(frozen[name]) == expected
        }
        trained = {name: value for name, value in trained.items() if name not in base}
        averaged = {name: value for name, value in averaged.items() if name not in base}
        weights = {name: value for name, value in (trained | averaged).items() if isinstance(value, torch.Tensor)}
        frozen_names = frozen.keys() & weights.keys()
        is_large = _size_in_bytes(weights, frozen_names) >= FROZEN_APART_BYTES
        files.frozen = frozen_names if is_large else set()
        self._add_tensors(files, "model", weights, apart=files.frozen)
        extra = {
            "model": {name: value for name, value in trained.items() if name not in weights},
            "task": {name: value for name, value in state.task.state_dict().items() if not name.startswith("model.")},
        }
        if any(extra.values()):
            self._add_tree(files, "extra", extra)
        if full:
            training_state = {name: part.state_dict() for name, part in self._parts.items()}
            training_state["trained_weights"] = {name: trained[name] for name in averaged}
            training_state["ranks"] = rank_states
            self._add_tree(files, "state", training_state)
        self._snapshots.end()

        progress = {
            "code": self.code,
            "clock": state.clock.state_dict(),
            "epochs": state.clock.elapsed("ep"),
            "max_duration": str(state.settings.max_duration),
            "scored": eval_done,
            "evaluated": evaluated,
            "done": done,
            "stop_reason": state.stop_reason,
            "metrics": state.metrics,
            "ranking": state.ranking.state_dict(),
            "layout": self._layout(),
        }
        if base:
            progress["base"] = base
        files.texts["progress.json"] = json.dumps(progress, indent=2, default=float) + "\n"
        files.texts["config.yaml"] = self._config
        files.texts["data.json"] = describe_data(state.info)
        return files

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint into the run. State that differs by rank is loaded only into equally many ranks."""
        state = self._state
        strategy = self._strategy
        progress = checkpoint.progress
        read = strategy.read_tensors
        saved = checkpoint.state(read) if checkpoint.full else {"trained_weights": {}, "ranks": []}
        load_trained(state.task, checkpoint, checkpoint.weights(read) | saved["trained_weights"])
        self._base = {name: expected for name, expected in self._base.items() if name in progress["base"]}
        state.clock.load_state_dict(progress["clock"])
        state.ranking.load_state_dict(progress["ranking"])
        state.metrics.update(progress["metrics"])
        for name, part in self._parts.items():
            if name in saved and _target(checkpoint.config, name) == _target(self._job.config, name):
                part.load_state_dict(saved[name])
        if len(saved["ranks"]) == strategy.size:
            rank_state = saved["ranks"][strategy.rank]
            for name in rank_state.keys() & self._per_rank_parts.keys():
                self._per_rank_parts[name].load_state_dict(rank_state[name])
            if self._has_extra_state:
                state.task.set_extra_state(rank_state["task"])
        layout = self._layout()
        if progress["layout"] != layout:
            changes = [f"{key} {value}" for key, value in progress["layout"].items() if layout.get(key) != value]
            before = ", ".join(changes)
            log.info(f"The checkpoint was made with {before}, so from here the numbers may round differently.")

    def _layout(self) -> dict[str, Any]:
        """Describe the hardware and software that decide how the numbers round."""
        layout = {
            "device": self._state.device.type,
            "ranks": self._strategy.size,
            "strategy": self._strategy.name,
            "torch": str(torch.__version__),
        }
        if self._state.device.type == "cpu":
            layout["threads"] = torch.get_num_threads()
        return layout

    def _rank_state(self) -> dict[str, Any]:
        """Return a copy of the state that differs from rank to rank."""
        rank_state = {name: part.state_dict() for name, part in self._per_rank_parts.items()}
        if self._has_extra_state:
            rank_state["task"] = self._state.task.get_extra_state()
        named: tensors.Tensors = {}
        plain = tensors.split(rank_state, "task", named)
        return tensors.join(plain, {name: tensors.snapshot(tensor) for name, tensor in named.items()})

    def _add_tree(self, files: Files, stem: str, tree: dict[str, Any]) -> None:
        """Add nested state as a JSON file, with its tensors in safetensors files beside it."""
        named: tensors.Tensors = {}
        plain = {name: tensors.split(part, name, named) for name, part in tree.items()}
        files.texts[f"{stem}.json"] = json.dumps(plain) + "\n"
        self._add_tensors(files, stem, named)

    def _add_tensors(self, files: Files, stem: str, named: tensors.Tensors, apart: Collection[str] = ()) -> None:
        """Add tensors as safetensors files. Those named in `apart` get files of their own."""
        if self._strategy.sharded:
            self._add_shards(files, stem, named)
            return
        copies = {name: self._snapshots.take(value) for name, value in named.items()}
        if not apart:
            files.arrays[f"{stem}.safetensors"] = copies
            return
        together, own = (f"{stem}-{number:05}-of-00002.safetensors" for number in (1, 2))
        files.arrays[together] = {name: value for name, value in copies.items() if name not in apart}
        files.arrays[own] = {name: value for name, value in copies.items() if name in apart}
        weight_map = {name: file for file in (together, own) for name in files.arrays[file]}
        index = {"metadata": {"total_size": _size_in_bytes(named, named)}, "weight_map": weight_map}
        files.texts[f"{stem}.safetensors.index.json"] = json.dumps(index, indent=2) + "\n"

    def _add_shards(self, files: Files, stem: str, named: tensors.Tensors) -> None:
        """Leave each rank its own shards to write, and rank 0 all else, some of which only it may have."""
        shards = {name: value for name, value in named.items() if is_sharded_by_rows(value)}
        if shards:
            files.shards[stem] = shards
        others = {name: whole(value) for name, value in named.items() if name not in shards}
        if self._strategy.rank == 0:
            copies = {name: self._snapshots.take(value) for name, value in others.items()}
            files.arrays[f"{stem}-unsharded.safetensors"] = copies

    def _frozen(self) -> tensors.Tensors:
        parameters = self._state.model.named_parameters(remove_duplicate=False)
        return {name: value for name, value in parameters if not value.requires_grad}

    def _float_buffers(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, value) for name, value in self._state.task.named_buffers() if value.is_floating_point()]

    @torch.no_grad()
    def _refuse_nonfinite(self) -> None:
        """Raise if a weight is not finite on any rank. The last loss was finite, but its gradient may not have been."""
        checks = {}
        for name, parameter in self._state.task.named_parameters():
            total = local(parameter).sum(dtype=torch.promote_types(parameter.dtype, torch.float32))
            # What is not trained may be a mask, and hold infinity on purpose.
            checks[name] = total.isfinite() if parameter.requires_grad else ~total.isnan()
        for name, buffer in self._float_buffers():
            if name not in self._nan_buffers:
                checks[name] = ~buffer.isnan().any()
        flags = torch.stack(list(checks.values())).tolist() if checks else []
        local_bad = [name for name, finite in zip(checks, flags, strict=True) if not finite]
        if bad := [name for names in self._strategy.gather(local_bad) for name in names]:
            raise RunError(
                f"{bad[0].removeprefix('model.')} is not finite after step {self._state.clock.step}, so that "
                "step is not saved. Lower the learning rate, or set grad_clip.threshold."
            )


def _size_in_bytes(named: tensors.Tensors, names: Collection[str]) -> int:
    return sum(named[name].numel() * named[name].element_size() for name in names)


def _target(config: dict[str, Any], part: str) -> Any:
    """Return the `_target_` that the config gives a part. A part whose class has changed starts without state."""
    group, _, name = part.partition(".")
    node = config.get(group) if group in ("scheduler", "algorithm", "callback", "logger") else None
    if group != "scheduler" and isinstance(node, dict):
        node = node.get(name)
    return node.get("_target_") if isinstance(node, dict) else None
