# 80% on CIFAR-10 as soon as a CPU can: a small whitened CNN, trained with Muon.
defaults:
  - /algorithm: [identity_init, whitening, label_smoothing]
  - override /model: airbench
  - override /data: cifar10
  - override /optimizer: muon
  - override /scheduler: linear

max_duration: 4ep # 500 steps
batch_size: 400 # samples per optimizer step
eval_interval: null # only at the end
precision: amp_auto # bf16 on a CPU that has instructions for it, where a step takes half the time

task:
  tta: mirror_shift # six views gain more than the same time spent on training

model:
  widths: [48, 96] # channels of each stage
  depths: [2, 2] # four trained convolutions in all
  stem_kernel: 4 # patches that overlap by half
  stem_stride: 2 # leaves all later layers a quarter of the work
  stem_width: 32 # the 16 strongest of a patch's 48 directions, with both signs
  first_kernel: 2 # saves work where there are the most pixels
  activation: relu # GELU is slow on a CPU
  logit_scale: 2.0 # over the last width

data:
  augment:
    flip: alternate # two epochs in a row show both sides of every image
    padding: 1 # pixels; enough to vary where the stem's stride falls
    padding_mode: reflect # in place of black

optimizer:
  lr: 0.2 # the filters' learning rate
  weight_decay: 0.0 # renormalize takes its place
  momentum: 0.6 # short, as the run is
  ns_steps: 3 # a rough orthogonalization is enough
  match_adamw: false # the rate is that of the plain orthogonal update
  renormalize: true # keeps the updates' share of each filter the same
  companion: sgd # for the biases and the head

param_groups:
  biases:
    match: '*.bias' # BatchNorm's
    lr: 21.2 # 0.053 per sample of the batch
    weight_decay: 3.8e-5 # as in cifar10_94
    options: {momentum: 0.85} # SGD's
  head:
    lr: 268.0 # 0.67 per sample of the batch
    weight_decay: 3.0e-6 # as in cifar10_94
    options: {momentum: 0.85} # SGD's

scheduler:
  warmup: 0ba # straight down from the first step

algorithm:
  whitening:
    images: 1000 # enough for 48 values a patch
    epsilon: 0.005 # amplifies the faint directions less
    bias_duration: 0ba # so the backward pass never reaches the stem
  label_smoothing:
    smoothing: 0.2 # twice the usual
