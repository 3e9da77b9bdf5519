# Freeze the layers one after another, first to last, to make late epochs cheaper.
_target_: trainctl.algorithms.LayerFreezing
freeze_start: 0.5dur # nothing is frozen before this
freeze_level: 1.0 # share of the layers that are frozen by the end; the last never is
