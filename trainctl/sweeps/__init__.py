"""Many runs from one command: grids, cross-validation and searches."""
