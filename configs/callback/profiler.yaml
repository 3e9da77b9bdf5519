# End with a table of time by phase, and record a torch.profiler trace of a few steps.
_target_: trainctl.callbacks.Profiler
trace_start: 10ba # how much training comes before the trace; null for no trace
trace_length: 5ba # how much the trace covers, up to 100 steps
trace_details: false # also record shapes, memory and Python stacks, which is slower and much larger
