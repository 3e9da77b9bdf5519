# Train on the samples of each batch that have a high loss.
_target_: trainctl.algorithms.SelectiveBackprop
start: 0.5dur # when selection begins
end: 0.9dur # when it ends
keep: 0.5 # share of each batch to train on
scale_factor: 1.0 # images are shrunk by this for scoring
interrupt: 2 # every this many steps, one trains on its whole batch; 0 for never
