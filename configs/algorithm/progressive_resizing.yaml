# Train on small images first, then grow them.
_target_: trainctl.algorithms.ProgressiveResizing
initial_scale: 0.5 # the first size, as a share of the image's side
delay_fraction: 0.5 # share of the run at that scale
finetune_fraction: 0.2 # share of the run at full size, at the end
size_increment: 4 # widths are multiples of this
mode: resize # resize takes the nearest pixel | crop takes one random window per step
fixed_targets: false # true says that nothing else in a batch depends on where the pixels are
