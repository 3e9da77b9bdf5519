"""Methods that change how a model trains."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "Alibi": "surgery.alibi",
        "AugMix": "augmentation.augmix",
        "BlurPool": "surgery.blurpool",
        "ChannelsLast": "surgery.channels_last",
        "ColOut": "augmentation.colout",
        "CutMix": "augmentation.cutmix",
        "CutOut": "augmentation.cutout",
        "Distillation": "distillation.algorithm",
        "EMA": "weights.ema",
        "Factorize": "surgery.factorize",
        "GatedLinearUnits": "surgery.gated_linear_units",
        "GhostBatchNorm": "surgery.ghost_batchnorm",
        "GyroDropout": "surgery.gyro_dropout",
        "IdentityInit": "weights.identity_init",
        "LabelSmoothing": "augmentation.label_smoothing",
        "LayerFreezing": "weights.layer_freezing",
        "LowPrecisionGroupNorm": "surgery.low_precision_norms",
        "LowPrecisionLayerNorm": "surgery.low_precision_norms",
        "MixUp": "augmentation.mixup",
        "MultiSampleDropout": "surgery.multi_sample_dropout",
        "ProgressiveResizing": "augmentation.progressive_resizing",
        "RandAugment": "augmentation.randaugment",
        "SAM": "gradients.sam",
        "SWA": "weights.swa",
        "SelectiveBackprop": "gradients.selective_backprop",
        "SeqLengthWarmup": "augmentation.seq_length_warmup",
        "SqueezeExcite": "surgery.squeeze_excite",
        "StochasticDepth": "surgery.stochastic_depth",
        "WeightStandardization": "surgery.weight_standardization",
        "Whitening": "weights.whitening",
    },
)
