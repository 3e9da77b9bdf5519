"""Methods that change how a model trains."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "BlurPool": "surgery.blurpool",
        "ChannelsLast": "surgery.channels_last",
        "ColOut": "augmentation.colout",
        "CutMix": "augmentation.cutmix",
        "CutOut": "augmentation.cutout",
        "Distillation": "distillation.algorithm",
        "EMA": "weights.ema",
        "GhostBatchNorm": "surgery.ghost_batchnorm",
        "HeadBiasInit": "weights.head_bias_init",
        "IdentityInit": "weights.identity_init",
        "KaimingInit": "weights.kaiming_init",
        "LabelSmoothing": "augmentation.label_smoothing",
        "LayerFreezing": "weights.layer_freezing",
        "MixUp": "augmentation.mixup",
        "MixUpOrCutMix": "augmentation.mixup_or_cutmix",
        "MultiSampleDropout": "surgery.multi_sample_dropout",
        "ProgressiveResizing": "augmentation.progressive_resizing",
        "RandAugment": "augmentation.randaugment",
        "SAM": "gradients.sam",
        "SWA": "weights.swa",
        "SelectiveBackprop": "gradients.selective_backprop",
        "SeqLengthWarmup": "augmentation.seq_length_warmup",
        "SqueezeExcite": "surgery.squeeze_excite",
        "StochasticDepth": "surgery.stochastic_depth",
        "Whitening": "weights.whitening",
    },
)
