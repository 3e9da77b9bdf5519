"""The base of the data modules that read inputs and labels from folders and tables."""
