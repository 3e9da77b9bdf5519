# Give each image a few random colour and geometry changes.
_target_: trainctl.algorithms.RandAugment
severity: 9 # the greatest strength of an operation, from 0 to 10
depth: 2 # operations per image
augmentation_set: all # all | original (milder colour changes) | safe (no colour, contrast, brightness or sharpness)
mean: null # the normalisation to undo, one number or one per channel; null takes the data's
std: null # the standard deviation that goes with mean
fixed_targets: false # true says that nothing else in a batch depends on where the pixels are
