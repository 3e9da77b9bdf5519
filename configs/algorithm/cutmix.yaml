# Paste a box from one image into another, and mix their labels by area.
_target_: trainctl.algorithms.CutMix
alpha: 1.0 # the box's share of the area is drawn from Beta(alpha, alpha)
uniform_sampling: false # cover pixels at the edge as often as those in the middle
