# Make the first convolution a fixed filter that decorrelates the patches of the training images.
_target_: trainctl.algorithms.Whitening
images: 5000 # how many to take the statistics from
epsilon: 5.0e-4 # added to each eigenvalue; more amplifies the faint directions less
bias_duration: 1dur # how long that layer's bias trains
