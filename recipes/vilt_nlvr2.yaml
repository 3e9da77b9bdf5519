# Fine-tune ViLT to judge sentences about two images: add data.root=DIR for NLVR2, or data.train=TABLE.
defaults:
  - override /model: vilt_visual_reasoning
  - override /data: image_pairs
  - override /task: visual_reasoning
  - override /optimizer: adamw
  - override /scheduler: linear

max_duration: 10ep # as published, like the rest of this file
batch_size: 128 # reached by accumulation
microbatch_size: auto # split the batch until it fits the device

decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 1.0e-4 # for the whole model
  betas: [0.9, 0.98] # a shorter memory of the variance than AdamW's default
  weight_decay: 0.01 # times the rate

scheduler:
  warmup: 0.1dur # then a straight line down to 0
