# Any Hugging Face text or image encoder, with a new classification head.
_target_: trainctl.models.hf_classifier
name: distilbert/distilbert-base-uncased # a model on the Hugging Face hub, or a folder written by save_pretrained
num_classes: null # the number of outputs; null takes it from the data
pretrained: true # false starts from random weights; name may then be just a kind, such as bert
options: {} # changes to the model's own config, such as {dropout: 0.2}
lora: # train low-rank adapters and the head, and save only those
  rank: null # the adapters' rank, such as 8; null trains the whole model
  alpha: null # the update is scaled by alpha / rank; null is twice the rank
  dropout: 0.0 # the dropout rate on the adapters' input
  modules: null # names of the layers to adapt, such as [q_lin, v_lin]; null takes every linear layer
  base: fp32 # how the frozen linear layers are held: fp32, bf16, or 4bit with the finetune extra
