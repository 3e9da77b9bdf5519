# Run the head on several dropout masks of the same features, and average the losses.
_target_: trainctl.algorithms.MultiSampleDropout
rate: 0.3 # the dropout rate of every mask, or a list with one for each, such as [0.1, 0.2, 0.3]
samples: null # the number of masks; null is 8, or the length of that list
average: loss # loss | logits, which averages the outputs ahead of one loss
head: null # the module whose input is masked; null takes the last Linear layer that runs
