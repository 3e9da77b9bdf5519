# Learn to find objects from your own images and boxes, in the layout of COCO, YOLO or Pascal VOC: add data.root=DIR.
defaults:
  - override /task: detection
  - override /model: timm_detector
  - override /data: box_folder
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /callback: [predictions]

max_duration: 11ep # minutes on a laptop for some hundred images; more gains a little
batch_size: 4 # small, so that a small data set gives enough steps
microbatch_size: auto # split the batch if the device runs out of memory
eval_interval: 0.25dur # four times in a run

data:
  augment:
    flip: true # turn this off if left and right matter
    zoom: [0.92, 1.08] # mild, for a short run
    color: 0.1 # turn this off if brightness or saturation tells the classes apart

decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 0.0015 # a large backbone, or a detector with COCO weights, wants about 0.0001
