# Weights & Biases. If it cannot be reached, training goes on and the run is recorded for `wandb sync`.
_target_: trainctl.loggers.WandbLogger
project: null # the W&B project; null is WANDB_PROJECT, or else trainctl
entity: null # a user or a team; null is WANDB_ENTITY, or else the login's default
group: null # null groups the trials of a sweep, and nothing else
name: null # the run's name there; null follows the run's folder
tags: [] # added to the job's own tags, in W&B only
config: {} # more values to record beside the job's own config
offline: false # only record the run, for `wandb sync`; so does WANDB_MODE=offline
checkpoints: false # upload a finished run's best and last checkpoints as artifacts
timeout: 1min # how long W&B may take to answer before the run is recorded offline instead
