# ResNet-50 on ImageNet as torchvision's V1 weights were trained (published: 76.1%): add data.root=DIR.
defaults:
  - override /model: resnet50
  - override /data: image_folder
  - override /optimizer: sgd
  - override /scheduler: step

max_duration: 90ep # scheduler.period does not stretch with it
batch_size: 256 # published on 8 GPUs
microbatch_size: auto # split the batch if the device runs out of memory

data:
  image_size: 224 # for training and evaluation
  crop_ratio: 0.875 # evaluate on the centre of 256 pixels
  augment:
    crop: inception # torchvision's RandomResizedCrop
    min_area: 0.08 # of the whole image
    flip: true # mirror half of them

optimizer:
  lr: 0.1 # for 256 samples
  momentum: 0.9 # the usual
  weight_decay: 1.0e-4 # on every parameter

scheduler:
  period: 30ep # two drops
  gamma: 0.1 # each to a tenth
