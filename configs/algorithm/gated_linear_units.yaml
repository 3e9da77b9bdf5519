# Give a transformer's feed-forward blocks a multiplicative gate, as in GEGLU and SwiGLU.
_target_: trainctl.algorithms.GatedLinearUnits
