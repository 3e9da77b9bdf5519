"""The few lines that describe a job before it starts."""

from pathlib import Path

from trainctl.core.state import State
from trainctl.runtime.device import device_name
from trainctl.utils.errors import abridge


def overview(state: State, config: dict) -> list[tuple[str, str]]:
    """Labels and their lines."""
    settings, clock, info = state.settings, state.clock, state.info
    data = [f"{'?' if size is None else f'{size:,}'} {split}" for split, size in info.sizes.items()]
    data += [f"{len(info.classes):,} classes"] if info.classes else []
    data += ["inputs " + "x".join(map(str, info.input_shape))] if info.input_shape else []
    length = f"{settings.max_duration}" + (f" ({clock.total_steps:,} steps)" if clock.total_steps else "")
    parts = f" in parts of {state.microbatch_size}" if state.microbatch_size else ""
    ranks = f" x {state.ranks.size} ranks" if state.ranks.size > 1 else ""
    best = (
        f"{state.ranking.mode} {state.ranking.metric}" if state.ranking.metric else "the last step (no validation data)"
    )
    if not state.picks_best:
        best = "the last step (validation is on the test split)"
    lines = [
        ("run", _near(state.folder)),
        ("data", ", ".join(data)),
        *_model(state, config.get("model", {}).get("name")),
        *_optimizers(state),
        ("algorithms", ", ".join(config.get("algorithm") or ())),
        ("length", f"{length}, batch {clock.current_batch_size}{parts}"),
        ("device", f"{device_name(state.device)}{ranks}, {state.precision}"),
        ("best", best),
    ]
    return [(label, text) for label, text in lines if text]


def _near(folder: Path | None) -> str:
    return str(folder.relative_to(Path.cwd()) if folder and Path.cwd() in folder.parents else folder)


def _model(state: State, name: object) -> list[tuple[str, str]]:
    model = state.model
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    sizes = {child: sum(p.numel() for p in module.parameters()) for child, module in model.named_children()}
    title = f"{name or type(model).__name__.removeprefix('FSDP')}, {total:,} parameters"
    return [
        ("model", title + (f" ({trainable:,} trainable)" if trainable != total else "")),
        ("", abridge((f"{child} {size:,}" for child, size in sizes.items() if size), 8)),
    ]


def _optimizers(state: State) -> list[tuple[str, str]]:
    lines = []
    for optimizer in state.optimizers.values():
        for group in optimizer.param_groups:
            schedule = type(group["schedule"]).__name__.removesuffix("Schedule").lower() or "constant"
            warmup = getattr(group["schedule"], "warmup", None)
            words = [type(optimizer).__name__, f"lr {group['initial_lr']:g}", f"decay {group.get('weight_decay', 0):g}"]
            words.append(schedule + (f" after {warmup} of warm-up" if warmup and warmup.value else ""))
            size = sum(parameter.numel() for parameter in group["params"])
            lines.append((f"{group['name']} ({size:,}): ", ", ".join(words)))
    return [("" if row else "optimizer", name * (len(lines) > 1) + text) for row, (name, text) in enumerate(lines)]
