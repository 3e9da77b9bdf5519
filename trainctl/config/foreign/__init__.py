"""Other trainers' settings are refused, with our spelling of each. Importing this imports neither torch nor Hydra."""
