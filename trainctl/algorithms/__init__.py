"""Methods that change how a model trains."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "BlurPool": "blurpool",
        "ChannelsLast": "channels_last",
        "ColOut": "colout",
        "CutMix": "cutmix",
        "CutOut": "cutout",
        "EMA": "ema",
        "GhostBatchNorm": "ghost_batchnorm",
        "IdentityInit": "identity_init",
        "LabelSmoothing": "label_smoothing",
        "LayerFreezing": "layer_freezing",
        "MixUp": "mixup",
        "MultiSampleDropout": "multi_sample_dropout",
        "ProgressiveResizing": "progressive_resizing",
        "RandAugment": "randaugment",
        "SAM": "sam",
        "SWA": "swa",
        "SelectiveBackprop": "selective_backprop",
        "SeqLengthWarmup": "seq_length_warmup",
        "SqueezeExcite": "squeeze_excite",
        "StochasticDepth": "stochastic_depth",
        "Whitening": "whitening",
    },
)
