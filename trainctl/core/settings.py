"""The config keys that the engine itself reads. `configs/trainctl.yaml` explains each one."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from trainctl.core.duration import Duration
from trainctl.core.schema import Count, Positive, PositiveInt, Range, coerce
from trainctl.utils.errors import InputError

Auto = Literal["auto"]
PositiveFraction = Annotated[float, Range(0, 1, above=True)]

_MAX_TAG_LENGTH = 64  # W&B refuses longer ones


@dataclass(frozen=True)
class Monitor:
    """The keys under `monitor`: the metric that decides which step is best."""

    metric: str | None = None
    mode: Literal["min", "max"] | None = None


@dataclass(frozen=True)
class GradClip:
    """The keys under `grad_clip`."""

    type: Literal["norm", "value", "adaptive"] = "norm"
    threshold: Positive | None = None


@dataclass(frozen=True)
class Checkpointing:
    """The keys under `checkpoint`."""

    interval: Duration | None = field(default=Duration.parse("5min"))
    keep: PositiveInt | None = 2
    top_k: PositiveInt = 1
    dir: Path | str | None = None
    weights_only: bool = False
    retries: Count = 5


@dataclass(frozen=True)
class Loading:
    """The keys under `loader`."""

    num_workers: Count | Auto = "auto"
    pin_memory: bool | Auto = "auto"
    drop_last: bool | Auto = "auto"
    shuffle: bool = True
    balance_classes: bool = False
    repeats: PositiveInt = 1

    def __post_init__(self) -> None:
        if self.resamples and not self.shuffle:
            raise InputError(f"'{self.resamples}' draws each epoch's samples anew, so it needs loader.shuffle=true.")

    @property
    def resamples(self) -> str | None:
        """The key, if any, by which an epoch has some samples several times and others not at all."""
        if self.balance_classes:
            return "loader.balance_classes"
        return "loader.repeats" if self.repeats > 1 else None


@dataclass(frozen=True)
class Distributed:
    """The keys under `distributed`."""

    sync_batchnorm: bool = False
    find_unused_parameters: bool | Auto = "auto"
    comm_hook: Any = None
    wrap: list[str] | Auto = "auto"
    activation_checkpointing: bool = False
    deferred_init: bool = True
    timeout: Duration = field(default=Duration.parse("30min"))


@dataclass(frozen=True)
class Debug:
    """The keys under `debug`."""

    fast_dev_run: bool = False
    limit_train_batches: int | PositiveFraction | None = None
    limit_val_batches: int | PositiveFraction | None = None
    limit_test_batches: int | PositiveFraction | None = None
    overfit_batches: PositiveInt | None = None
    sanity_batches: Count = 0
    detect_anomaly: bool = False


@dataclass(frozen=True)
class Settings:
    """The top-level keys. Creating one checks them against each other."""

    name: str = "quickstart"
    tags: list[str] = field(default_factory=list)
    note: str | None = None
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    output_dir: Path | None = None
    project_dir: Path | None = None

    max_duration: Duration = field(default=Duration.parse("10ep"))
    min_duration: Duration | None = None
    time_limit: Duration | None = None
    batch_size: PositiveInt = 64
    batch_schedule: dict[str, PositiveInt] | None = None
    microbatch_size: PositiveInt | Auto | None = None
    eval_interval: Duration | None = field(default=Duration.parse("1ep"))
    eval_batch_size: PositiveInt | None = None
    log_interval: Duration = field(default=Duration.parse("20ba"))
    monitor: Monitor = field(default_factory=Monitor)
    on_nonfinite: Literal["stop", "skip"] = "stop"
    display: Literal["auto", "plain", "none"] = "auto"

    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: PositiveInt | list[Count] | Auto = 1
    num_nodes: PositiveInt = 1
    strategy: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    max_restarts: Count = 0
    precision: Literal["auto", "amp_auto", "fp32", "amp_bf16", "amp_fp16"] = "auto"
    compile: bool | Literal["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = False
    deterministic: bool = False
    channels_last: bool | Auto = "auto"
    cudnn_benchmark: bool = True
    tf32: bool = True

    grad_clip: GradClip = field(default_factory=GradClip)
    checkpoint: Checkpointing = field(default_factory=Checkpointing)
    loader: Loading = field(default_factory=Loading)
    distributed: Distributed = field(default_factory=Distributed)
    debug: Debug = field(default_factory=Debug)

    def __post_init__(self) -> None:
        if self.debug.fast_dev_run:
            one_each = replace(self.debug, limit_val_batches=1, limit_test_batches=1)
            for key, value in {"max_duration": Duration.parse("1ba"), "min_duration": None, "debug": one_each}.items():
                object.__setattr__(self, key, value)
        for tag in self.tags:
            if not tag.strip() or len(tag) > _MAX_TAG_LENGTH:
                raise InputError(f"Each of 'tags' must have 1 to {_MAX_TAG_LENGTH} characters, unlike {tag!r}.")
        if self.max_duration.unit == "dur":
            raise InputError("'max_duration' cannot be in dur, which is a fraction of it. Use ep, ba, sp, tok or hr.")
        if self.time_limit and self.time_limit.unit != "sec":
            raise InputError("'time_limit' must be a wall-clock time, such as 2h. The run's length is 'max_duration'.")
        for key, duration in self.durations().items():
            if not duration.value and key != "min_duration":
                raise InputError(f"'{key}' must be more than {duration}.")
        minimum = self.min_duration
        maximum = self.max_duration
        limits = {"dur": 1, maximum.unit: maximum.value}  # other units cannot be compared yet
        if minimum and minimum.unit in limits and minimum.value > limits[minimum.unit]:
            raise InputError(f"'min_duration' ({minimum}) is longer than 'max_duration' ({maximum}).")
        for start, _ in self.batch_sizes():
            unit = maximum.unit if start.unit == "dur" else start.unit
            if unit in ("tok", "sec"):
                raise InputError(f"'batch_schedule.{start}': batches are loaded ahead, so give it in ep, ba or sp.")
        for split in ("train", "val", "test"):
            limit = getattr(self.debug, f"limit_{split}_batches")
            min_limit = 1 if split == "train" else 0
            if isinstance(limit, int) and limit < min_limit:
                raise InputError(f"'debug.limit_{split}_batches' must be at least {min_limit}, not {limit}.")
        if isinstance(self.devices, list) and (not self.devices or len(set(self.devices)) < len(self.devices)):
            raise InputError(f"'devices' must list each device once, as in [0,1], not {self.devices}.")
        if self.compile in ("reduce-overhead", "max-autotune") and self.microbatch_size is not None:
            raise InputError(
                f"compile={self.compile} replays CUDA graphs, which overwrite an earlier microbatch's results. "
                "Set microbatch_size=null, or compile=true."
            )
        if self.distributed.timeout.unit != "sec":
            raise InputError("'distributed.timeout' must be a wall-clock time, such as 30min.")

    @property
    def shards_model(self) -> bool:
        """Whether the strategy spreads the parameters over the ranks."""
        return self.strategy in ("fsdp", "hsdp")

    def durations(self) -> dict[str, Duration]:
        """Return the durations that are set, by config key."""
        named = {
            "max_duration": self.max_duration,
            "min_duration": self.min_duration,
            "time_limit": self.time_limit,
            "eval_interval": self.eval_interval,
            "log_interval": self.log_interval,
            "checkpoint.interval": self.checkpoint.interval,
        }
        return {key: duration for key, duration in named.items() if duration}

    def batch_sizes(self) -> list[tuple[Duration, int]]:
        """Return `batch_schedule` as pairs of a start and a batch size."""
        return [
            (coerce(start, Duration, "batch_schedule"), size) for start, size in (self.batch_schedule or {}).items()
        ]
