# airbench94 for a GPU: 94% on CIFAR-10.
defaults:
  - /algorithm: [identity_init, whitening, label_smoothing]
  - override /model: airbench
  - override /data: cifar10
  - override /optimizer: muon
  - override /scheduler: linear

max_duration: 8ep # 200 steps
batch_size: 2000 # samples per optimizer step
eval_interval: null # only at the end

task:
  tta: mirror_shift # the published figure is of these six views

data:
  augment:
    flip: alternate # two epochs in a row show both sides of every image
    padding: 2 # pixels
    padding_mode: reflect # in place of black

optimizer:
  lr: 0.24 # the filters' learning rate
  weight_decay: 0.0 # renormalize takes its place
  momentum: 0.6 # short, as the run is
  ns_steps: 3 # a rough orthogonalization is enough
  match_adamw: false # the rate is that of the plain orthogonal update
  renormalize: true # keeps the updates' share of each filter the same
  companion: sgd # for the biases and the head

# The published rates are for a summed loss. For this mean they are 2000 times as high, and the decays 2000 times as low.
param_groups:
  biases:
    match: '*.bias' # the stem's and BatchNorm's
    lr: 106.0 # 0.053 x 2000
    weight_decay: 3.7736e-5 # 0.004 / lr
    options: {momentum: 0.85} # SGD's
  head:
    lr: 1340.0 # 0.67 x 2000
    weight_decay: 2.9851e-6 # 0.004 / lr
    options: {momentum: 0.85} # SGD's

scheduler:
  warmup: 0ba # straight down from the first step

algorithm:
  whitening:
    bias_duration: 0.375dur # 3 epochs of 8
  label_smoothing:
    smoothing: 0.2 # twice the usual
