# Replace the weights near the end with the mean of snapshots.
_target_: trainctl.algorithms.SWA
swa_start: 0.7dur # snapshots are taken from here
swa_end: 0.97dur # the mean replaces the weights; the rest of the run refreshes BatchNorm statistics
update_interval: 1ep # between snapshots
schedule_swa_lr: false # between start and end, anneal the learning rate to swa_lr in place of the schedule
anneal_strategy: linear # linear | cos
anneal_steps: 10 # snapshots until swa_lr is reached
swa_lr: null # null holds the rate that the schedule had at swa_start
