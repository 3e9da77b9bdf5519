# The slurm preset, rehearsed on this machine by submitit's local executor. All trials start at once.
defaults:
  - slurm

_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher # in place of sbatch
