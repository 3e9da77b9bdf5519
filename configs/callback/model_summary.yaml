# Print the model's modules with their shapes and their parameter counts.
_target_: trainctl.callbacks.ModelSummary
depth: 2 # levels of modules to show; null shows all
