"""Running one job, from a checked config to a finished run folder."""
