"""The profiler callback: time by phase, and traces."""
