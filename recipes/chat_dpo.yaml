# Tune a chat model on preferences, with DPO and LoRA. Set data.train, and load_weights to start from a chat_sft run.
defaults:
  - override /task: dpo
  - override /model: hf_causal_lm
  - override /data: preferences
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 1ep # more tends to overfit
batch_size: 16 # preference pairs per step
microbatch_size: auto # split the batch to fit the device
eval_interval: 0.25dur # four times a run
decay_norm_and_bias: false # matters only without adapters
inherit: # these keys come from the run in load_weights, unless they are typed
  - model.name
  - model.pretrained
  - model.options
  - model.lora.rank
  - model.lora.alpha
  - model.lora.modules
  - model.lora.base
  - data.tokenizer
  - data.chat_template
  - data.added_tokens

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # small enough for a CPU
  lora:
    rank: 8 # null trains the whole model, which wants a rate of about 1e-6

data:
  tokenizer: ${model.name} # the model's own tokenizer

optimizer:
  lr: 1.0e-4 # a learning rate for adapters

scheduler:
  floor: 0.1 # the last rate, as a share of the peak

grad_clip:
  threshold: 1.0 # clip the gradient's norm to this
