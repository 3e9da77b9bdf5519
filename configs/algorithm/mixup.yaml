# Blend pairs of samples and their labels.
_target_: trainctl.algorithms.MixUp
alpha: 0.2 # the share is drawn from Beta(alpha, alpha); larger mixes more
