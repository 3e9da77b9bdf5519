"""The data modules that `data=` names."""
