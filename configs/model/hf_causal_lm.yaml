# Any Hugging Face model that predicts the next token.
_target_: trainctl.models.hf_causal_lm
name: distilbert/distilgpt2 # a model on the Hugging Face hub, or a folder written by save_pretrained
pretrained: true # false starts from random weights; name may then be just a kind, such as gpt2 or llama
options: {} # changes to the model's own config, such as {n_layer: 4, n_embd: 256, n_head: 4}
lora: # train low-rank adapters, and save only those
  rank: null # the adapters' rank, such as 8; null trains the whole model
  alpha: null # the update is scaled by alpha / rank; null is twice the rank
  dropout: 0.0 # the dropout rate on the adapters' input
  modules: null # names of the layers to adapt, such as [c_attn]; null takes every linear layer
  base: fp32 # how the frozen linear layers are held: fp32, bf16, or 4bit with the finetune extra
