# Hide a random square of the images.
_target_: trainctl.algorithms.CutOut
num_holes: 1 # squares per batch
length: 0.5 # a square's side, as a share of the image's shorter side
uniform_sampling: false # hide pixels at the edge as often as those in the middle
