# Train a fixed set of subnetworks in turn, in place of new dropout masks in each step.
_target_: trainctl.algorithms.GyroDropout
p: null # the share of the features that a subnetwork lacks; null keeps each dropout layer's own rate
sigma: 256 # subnetworks in the whole run; a multiple of tau
tau: 16 # subnetworks that train at the same time
