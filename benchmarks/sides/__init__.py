"""Three ways to train one `Workload`: by hand, with Lightning and with trainctl."""
