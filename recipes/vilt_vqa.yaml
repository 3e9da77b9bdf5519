# Fine-tune ViLT to answer questions about images: add data.root=DIR for VQAv2, or data.train=TABLE.
defaults:
  - override /model: vilt_question_answering
  - override /data: questions
  - override /task: question_answering
  - override /optimizer: adamw
  - override /scheduler: linear

max_duration: 10ep # as published, like the rest of this file
batch_size: 256 # reached by accumulation
microbatch_size: auto # split the batch until it fits the device
eval_interval: 0.1ep # the best and the last checkpoint are kept

decay_norm_and_bias: false # weight decay on weights only
param_groups:
  head:
    lr_scale: 10 # the new head learns faster

optimizer:
  lr: 1.0e-4 # for the backbone and the pooler
  betas: [0.9, 0.98] # a shorter memory of the variance than AdamW's default
  weight_decay: 0.01 # times the rate

scheduler:
  warmup: 0.1dur # then a straight line down to 0
