# Log the learning rate of every parameter group.
_target_: trainctl.callbacks.LearningRateMonitor
