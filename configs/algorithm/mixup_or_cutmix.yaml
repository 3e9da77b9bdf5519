# Give each step either MixUp or CutMix, never both.
_target_: trainctl.algorithms.MixUpOrCutMix
mixup_alpha: 0.2 # MixUp's share is drawn from Beta(alpha, alpha); larger mixes more
cutmix_alpha: 1.0 # the share of the area in CutMix's box is drawn from Beta(alpha, alpha)
cutmix_probability: 0.5 # share of the steps that get CutMix
