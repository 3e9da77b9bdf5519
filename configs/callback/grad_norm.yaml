# Log the gradient's norm before clipping: its mean and its largest value since the row before.
_target_: trainctl.callbacks.GradNormMonitor
p: 2 # the order of the norm: any number above 0, or inf
per_layer: false # also the mean for each module that has parameters
