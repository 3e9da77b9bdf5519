# Start convolutions as the identity, as far as their widths allow.
_target_: trainctl.algorithms.IdentityInit
