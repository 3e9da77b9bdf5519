# Fine-tune ViLT for image-text retrieval: add data.root=DIR for COCO, or data.train=TABLE.
defaults:
  - override /model: vilt_retrieval
  - override /data: captions
  - override /task: retrieval
  - override /optimizer: adamw
  - override /scheduler: linear

max_duration: 10ep # as published, like the rest of this file
batch_size: 256 # images, each with 16 captions; reached by accumulation
microbatch_size: auto # split the batch until it fits the device

data:
  annotations: dataset_coco.json # Karpathy's splits

decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 1.0e-4 # for the whole model
  betas: [0.9, 0.98] # a shorter memory of the variance than AdamW's default
  weight_decay: 0.01 # times the rate

scheduler:
  warmup: 0.1dur # then a straight line down to 0
