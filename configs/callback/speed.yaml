# Log samples and tokens per second, step time, the share spent waiting for data, and the time left.
_target_: trainctl.callbacks.SpeedMonitor
window: 100ba # the figures cover the latest logged rows that together span this
