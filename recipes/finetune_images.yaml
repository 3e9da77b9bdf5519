# Fine-tune a pretrained ResNet-18 on your own images, in one folder per class: add data.root=DIR.
defaults:
  - override /model: timm
  - override /data: image_folder
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 6ep # minutes on a laptop for some hundred photos; more gains a little
batch_size: 32 # small, so that a small data set gives enough steps
microbatch_size: auto # split the batch if the device runs out of memory

model:
  name: resnet18 # any timm model
  pretrained: true # on ImageNet; downloaded once

data:
  image_size: 160 # half the work of the model's own 224, which null takes
  augment:
    crop: true # a random part of each photo
    flip: true # turn this off if left and right matter, as in text
    min_area: 0.5 # mild, for a short run

freeze: {backbone: 1ep} # the new head settles first, so that its early gradients do not disturb the features
param_groups:
  backbone: {lr_scale: 0.15} # pretrained layers move more slowly than the head
decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 0.01 # the head's learning rate
  weight_decay: 0.05 # the usual for fine-tuning with AdamW

scheduler:
  warmup: 0.1dur # stretches with the run
