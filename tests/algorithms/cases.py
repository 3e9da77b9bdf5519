"""A tiny job for each bundled algorithm, and one for a stack of many: 4 epochs of 3 steps on `toys`."""

from tests.support.commands import SGD, job

TRAINING = [*SGD, "max_duration=4ep"]
POINTS = [*job(), *TRAINING]
TOKENS = [*job("sequences", "Tagger"), *TRAINING]
PICTURES = [*job("pictures", "convnet"), *TRAINING]
RESNET = [*job("pictures", None), "model=resnet20", "model.depth=8", "model.width=8", *TRAINING]
WORDS = [*job("sequences", "transformer"), "task=language_modeling", *TRAINING]
NORMED = [*job("pictures", "normed"), "precision=amp_bf16", *TRAINING]

TUNING = {
    "alibi": {"train_sequence_length_scaling": 0.6},
    "augmix": {"mean": 0.5, "std": 0.15, "width": 1},
    "factorize": {"min_channels": 32},
    "gyro_dropout": {"sigma": 12, "tau": 4},
    "randaugment": {"mean": 0.5, "std": 0.15},
    "blurpool": {"min_channels": 8},
    "ema": {"half_life": "3ba"},
    "swa": {"swa_start": "0.5dur", "swa_end": "0.9dur", "update_interval": "2ba"},
    "layer_freezing": {"freeze_start": "0dur"},
    "stochastic_depth": {"drop_rate": 0.5, "drop_warmup": "4ba"},
    "squeeze_excite": {"min_channels": 16, "latent_channels": 0.5},
    "ghost_batchnorm": {"ghost_batch_size": 4},
    "seq_length_warmup": {"min_seq_length": 2, "step_size": 1, "duration": "0.9dur"},
    "whitening": {"bias_duration": "2ba"},
    "multi_sample_dropout": {"samples": 3},
    "distillation": {"teacher": "teacher"},
}
JOBS = {
    "alibi": WORDS,
    "augmix": PICTURES,
    "factorize": RESNET,
    "gated_linear_units": WORDS,
    "gyro_dropout": [*POINTS, "+model.dropout=0.3"],
    "low_precision_groupnorm": NORMED,
    "low_precision_layernorm": NORMED,
    "weight_standardization": RESNET,
    "label_smoothing": POINTS,
    "mixup": POINTS,
    "cutmix": PICTURES,
    "mixup_or_cutmix": PICTURES,
    "colout": PICTURES,
    "cutout": PICTURES,
    "randaugment": PICTURES,
    "progressive_resizing": PICTURES,
    "channels_last": PICTURES,
    "blurpool": RESNET,
    "squeeze_excite": RESNET,
    "stochastic_depth": RESNET,
    "ghost_batchnorm": RESNET,
    "identity_init": RESNET,
    "kaiming_init": POINTS,
    "head_bias_init": POINTS,
    "whitening": PICTURES,
    "multi_sample_dropout": POINTS,
    "selective_backprop": POINTS,
    "seq_length_warmup": TOKENS,
    "sam": POINTS,
    "distillation": POINTS,
    "ema": POINTS,
    "swa": POINTS,
    "layer_freezing": [*POINTS, "+model.batchnorm=true"],
}
STACK = [name for name in JOBS if name not in ("seq_length_warmup", "channels_last", "distillation")]
STACK = [name for name in STACK if JOBS[name] not in (WORDS, NORMED) and name != "gyro_dropout"]  # nothing in a ResNet


def use(name, **settings):
    """Overrides that add one algorithm, with the bundled settings but for these."""
    return [f"+algorithm=[{name}]", *(f"algorithm.{name}.{key}={value}" for key, value in settings.items())]


def tuned(*names):
    """Overrides that add algorithms, set up for these tiny jobs."""
    settings = (f"algorithm.{name}.{key}={value}" for name in names for key, value in TUNING.get(name, {}).items())
    return [f"+algorithm=[{','.join(names)}]", *settings]


CASES = {name: [*base, *tuned(name)] for name, base in JOBS.items()} | {"stack": [*RESNET, *tuned(*STACK)]}
