# Fine-tune a Hugging Face encoder on a table of texts and labels. Set data.train.
defaults:
  - /algorithm: [multi_sample_dropout]
  - override /model: hf_classifier
  - override /data: text_table
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 3ep # more seldom helps
batch_size: 16 # texts are padded to the longest of their batch
microbatch_size: auto # split the batch if the device runs out of memory
decay_norm_and_bias: false # as BERT was trained

data:
  tokenizer: ${model.name} # the model's own tokenizer

optimizer:
  lr: 5.0e-5 # the backbone's learning rate

scheduler:
  warmup: 0.06dur # the backbone's warm-up

param_groups:
  head: # new weights need a higher rate
    lr: 1.0e-3 # the head's learning rate
    scheduler:
      _target_: trainctl.optim.LinearSchedule
      warmup: 0.1dur # the head's warm-up

grad_clip:
  threshold: 1.0 # clip the gradient's norm to this

algorithm:
  multi_sample_dropout:
    rate: [0.1, 0.2, 0.3, 0.4, 0.5] # one mask at each rate
