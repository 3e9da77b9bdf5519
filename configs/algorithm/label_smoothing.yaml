# Soften the targets, against overconfidence.
_target_: trainctl.algorithms.LabelSmoothing
smoothing: 0.1 # the share of probability spread over all classes
