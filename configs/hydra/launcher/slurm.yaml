# One Slurm job per trial. On preemption, or near its time limit, a job saves, is requeued and goes on.
defaults:
  - submitit_slurm

name: ${name} # as squeue shows it
nodes: ${num_nodes} # machines per trial
tasks_per_node: 1 # trainctl starts a node's ranks itself
gpus_per_node: ${gpus} # follows `devices`; none with accelerator=cpu
cpus_per_task: 8 # for all of a node's ranks and their loaders
mem_gb: null # per node; null is the partition's default
partition: null # null is the cluster's default
timeout_min: 240 # of one allocation, not of the run
signal_delay_s: 180 # the time left for the save when the limit nears
max_num_timeout: 100 # how often a job may reach the limit and be requeued; preemptions are not counted
