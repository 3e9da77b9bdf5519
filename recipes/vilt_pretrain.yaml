# Pre-train ViLT on images and their captions, by matching and masked words: add data.train=TABLE.
defaults:
  - override /model: vilt
  - override /data: image_text_table
  - override /task: pretraining
  - override /optimizer: adamw
  - override /scheduler: linear

# The published run is 25000ba at a batch of 4096, on millions of pairs.
max_duration: 10ep # suits a table of any size
batch_size: 256 # reached by accumulation
microbatch_size: auto # split the batch until it fits the device

model:
  prompts: none # they belong to fine-tuning

data:
  label_column: null # the pairs are their own labels
  image_size: 384 # the short side
  keep_aspect: true # images keep their shapes and are padded
  tokenizer: google-bert/bert-base-uncased # ViLT's own
  max_length: 40 # tokens, as in the pretrained model

decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 1.0e-4 # for the whole model
  betas: [0.9, 0.98] # a shorter memory of the variance than AdamW's default
  weight_decay: 0.01 # times the rate

scheduler:
  warmup: 0.1dur # then a straight line down to 0
