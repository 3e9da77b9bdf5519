# Replace a transformer's position embeddings with a penalty on distant tokens, so that it reads longer texts.
_target_: trainctl.algorithms.Alibi
max_sequence_length: null # the most tokens that the model is to accept; null keeps its own limit
train_sequence_length_scaling: 1.0 # such as 0.25: train on pieces of this share of the length, and evaluate on the whole
allow_pretrained: false # true starts from weights that were trained with position embeddings, which they lose
