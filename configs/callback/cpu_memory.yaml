# Log the main memory that the run and its loader workers use, and what the machine has left.
_target_: trainctl.callbacks.CPUMemoryMonitor
