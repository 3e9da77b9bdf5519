# metrics.csv in the run's folder.
_target_: trainctl.loggers.CSVLogger
