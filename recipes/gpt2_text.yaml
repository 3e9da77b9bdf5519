# Fine-tune a causal language model on text, or on prompts and responses. Set data.train.
defaults:
  - override /task: language_modeling
  - override /model: hf_causal_lm
  - override /data: text_corpus
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 1ep # or in tokens, such as 2e6tok
batch_size: 8 # samples of data.sequence_length tokens
microbatch_size: auto # split the batch if the device runs out of memory
eval_interval: 0.25dur # four times a run
decay_norm_and_bias: false # as GPT-2 was trained

data:
  tokenizer: ${model.name} # the model's own tokenizer
  sequence_length: 256 # tokens in a sample

optimizer:
  lr: 1.0e-4 # for a pretrained model; adapters and small new models want about 1e-3
  betas: [0.9, 0.95] # the usual for language models

scheduler:
  floor: 0.1 # the last rate, as a share of the peak

grad_clip:
  threshold: 1.0 # clip the gradient's norm to this
