# Log the GPU memory that is allocated and reserved, and its peak since the row before.
_target_: trainctl.callbacks.GPUMemoryMonitor
