# Learn a class for each pixel from your own images and masks: add data.root=DIR.
defaults:
  - override /task: segmentation
  - override /model: smp
  - override /data: mask_folder
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /callback: [predictions]

max_duration: 20ep # minutes on a laptop for some hundred small images; more gains a little
batch_size: 8 # small, so that a small data set gives enough steps
microbatch_size: auto # split the batch if the device runs out of memory
eval_interval: 0.1dur # ten times in a run

task:
  class_weights: balanced # mIoU counts a rare class as much as a common one

data:
  augment:
    flip: true # turn this off if left and right matter
    zoom: [0.9, 1.35] # mild, for a short run
    color: 0.2 # turn this off if brightness or saturation tells the classes apart

param_groups:
  encoder: {lr_scale: 0.5} # pretrained layers move more slowly than the rest
decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 0.003 # the decoder's learning rate
