# Skip random residual blocks of a ResNet in training.
_target_: trainctl.algorithms.StochasticDepth
stochastic_method: block # block skips it for the whole batch, which saves time | sample zeroes it per sample
drop_rate: 0.2 # the last block's chance of being skipped
drop_distribution: linear # linear grows with a block's depth | uniform
drop_warmup: 0dur # the rates rise from 0 over this time
