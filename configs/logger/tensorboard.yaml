# Event files in the run's tensorboard/ folder.
_target_: trainctl.loggers.TensorBoardLogger
