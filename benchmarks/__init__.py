"""trainctl against a hand-written loop and Lightning. `python -m benchmarks --help` lists the rows."""
