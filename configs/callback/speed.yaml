# Log samples and tokens per second, step time, the share spent waiting for data, the time left, and MFU.
_target_: trainctl.callbacks.SpeedMonitor
window: 100ba # the figures cover the latest logged rows that together span this
peak_flops: null # one device's peak in FLOP/s, for speed/mfu; null knows those of NVIDIA's data centre GPUs
