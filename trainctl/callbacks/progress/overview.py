"""The few lines that describe a job before it starts."""

from pathlib import Path

from trainctl.core.state import State
from trainctl.runtime.device import device_name
from trainctl.utils.errors import abridge


def overview(state: State, config: dict) -> list[tuple[str, str]]:
    """Return the overview as (label, text) rows."""
    settings = state.settings
    clock = state.clock
    info = state.info
    data = [f"? {split}" if size is None else f"{size:,} {split}" for split, size in info.sizes.items()]
    if info.classes:
        data.append(f"{len(info.classes):,} classes")
    if info.input_shape:
        data.append("inputs " + "x".join(map(str, info.input_shape)))
    length = f"{settings.max_duration}" + (f" ({clock.total_steps:,} steps)" if clock.total_steps else "")
    parts = f" in parts of {state.microbatch_size}" if state.microbatch_size else ""
    ranks = f" x {state.ranks.size} ranks" if state.ranks.size > 1 else ""
    if not state.picks_best:
        best = "the last step (validation is on the test split)"
    elif state.ranking.metric:
        best = f"{state.ranking.mode} {state.ranking.metric}"
    else:
        best = "the last step (no validation data)"
    lines = [
        ("run", _relative_path(state.folder)),
        ("data", ", ".join(data)),
        *_model(state, config.get("model", {}).get("name")),
        *_optimizers(state),
        ("algorithms", ", ".join(config.get("algorithm") or ())),
        ("length", f"{length}, batch {clock.current_batch_size}{parts}"),
        ("device", f"{device_name(state.device)}{ranks}, {state.precision}"),
        ("best", best),
    ]
    return [(label, text) for label, text in lines if text]


def _relative_path(folder: Path | None) -> str:
    return str(folder.relative_to(Path.cwd()) if folder and Path.cwd() in folder.parents else folder)


def _model(state: State, name: object) -> list[tuple[str, str]]:
    model = state.model
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    sizes = {child: sum(p.numel() for p in module.parameters()) for child, module in model.named_children()}
    title = f"{name or type(model).__name__.removeprefix('FSDP')}, {total:,} parameters"
    parts = abridge((f"{child} {size:,}" for child, size in sizes.items() if size), 8)
    return [
        ("model", title + (f" ({trainable:,} trainable)" if trainable != total else "")),
        ("", parts + (" (some are tied)" if sum(sizes.values()) > total else "")),
    ]


def _optimizers(state: State) -> list[tuple[str, str]]:
    groups = [(optimizer, group) for optimizer in state.optimizers.values() for group in optimizer.param_groups]
    lines: list[tuple[str, str]] = []
    for optimizer, group in groups:
        schedule = type(group["schedule"]).__name__.removesuffix("Schedule").lower() or "constant"
        warmup = getattr(group["schedule"], "warmup", None)
        if warmup and warmup.value:
            schedule += f" after {warmup} of warm-up"
        decay = group.get("weight_decay", 0)
        text = f"{type(optimizer).__name__}, lr {group['initial_lr']:g}, decay {decay:g}, {schedule}"
        if len(groups) > 1:
            size = sum(parameter.numel() for parameter in group["params"])
            text = f"{group['name']} ({size:,}): {text}"
        lines.append(("" if lines else "optimizer", text))
    return lines
