# Blend each image with a few randomly changed copies of itself.
_target_: trainctl.algorithms.AugMix
severity: 3 # from 0 to 10
depth: -1 # operations per copy; -1 picks 1, 2 or 3 for each
width: 3 # the number of copies
alpha: 1.0 # higher blends more evenly; near 0 picks one copy or the image itself
augmentation_set: all # all | original (milder colour changes) | safe (no colour, contrast, brightness or sharpness)
mean: null # the normalisation to undo, one number or one per channel; null takes the data's
std: null # likewise
fixed_targets: false # true says that nothing else in a batch depends on where the pixels are
