# ResNet-50 on ImageNet by timm's A3 procedure (published: 78.1%): add data.root=DIR. It needs timm.
defaults:
  - /algorithm: [mixup_or_cutmix]
  - override /model: timm
  - override /data: image_folder
  - override /optimizer: lamb
  - override /scheduler: cosine

max_duration: 100ep # the cosine stretches to any length
batch_size: 2048 # samples per optimizer step
microbatch_size: auto # split the batch if the device runs out of memory

model:
  name: resnet50 # timm starts the last BatchNorm of each block at zero

task:
  loss:
    _target_: trainctl.tasks.BinaryCrossEntropy
    sum_classes: false # the mean over the classes
    target_threshold: 0.2 # a mixed image counts fully for each class that has more than this of it

data:
  image_size: 224 # for evaluation
  train_image_size: 160 # half the work
  crop_ratio: 0.95 # evaluate on the centre of 235 pixels
  interpolation: bicubic # in training and evaluation
  augment:
    crop: inception # torchvision's RandomResizedCrop
    min_area: 0.08 # of the whole image
    flip: true # mirror half of them
    policy: rand-m6-mstd0.5-inc1 # timm's RandAugment: two operations at a magnitude of about 6

optimizer:
  lr: 0.008 # for 2,048 samples
  weight_decay: 0.02 # on weights only
decay_norm_and_bias: false # these also take Adam's plain step

scheduler:
  warmup: 5ep # in five steps
  initial: 0.0125 # from 1e-4
  floor: 1.25e-4 # down to 1e-6
  interval: 1ep # the rate changes once an epoch
  decay_from: start # timm's cosine runs from the first epoch, beneath the warm-up

algorithm:
  mixup_or_cutmix:
    mixup_alpha: 0.1 # very mild mixing
    cutmix_alpha: 1.0 # any size of box
