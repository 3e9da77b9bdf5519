# ViLT with missing-aware prompts on MM-IMDb's genres: add data.root=DIR.
defaults:
  - override /model: vilt
  - override /data: mmimdb
  - override /task: multilabel
  - override /optimizer: adamw
  - override /scheduler: linear

max_duration: 20ep # as published, like the rest of this file
batch_size: 256 # reached by accumulation
microbatch_size: auto # split the batch until it fits the device
eval_interval: 0.2ep # the best and the last checkpoint are kept

task:
  metrics: # besides macro F1, which decides what is best, and micro F1
    f1_weighted: f1_weighted # by each genre's count
    f1_samples: {_target_: trainctl.tasks.SamplesF1} # each sample's own, averaged

data:
  missing:
    ratio: 0.7 # of every split
    type: both # half of them lose the text, and half the image

freeze: backbone # the prompts, the pooler and the head are trained; for all of it, freeze=null optimizer.lr=1e-4
decay_norm_and_bias: false # weight decay on weights and prompts only

optimizer:
  lr: 0.01 # high, as suits prompts
  betas: [0.9, 0.98] # a shorter memory of the variance than AdamW's default
  weight_decay: 0.02 # times the rate

scheduler:
  warmup: 0.1dur # then a straight line down to 0
