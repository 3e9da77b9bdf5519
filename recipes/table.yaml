# Predict one column of a table from the others. Set data.train and data.label_column; for numbers add task=regression.
defaults:
  - override /model: table_mlp
  - override /data: table
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 2000ba # in steps, so that a small table gets enough; raise it for more than 100,000 rows
batch_size: 256 # rows per step
eval_interval: 0.02dur # often, since a small table is soon overfitted, and the best checkpoint is the one that is used
eval_batch_size: 4096 # rows are small
decay_norm_and_bias: false # weight decay on weights only

optimizer:
  lr: 0.01 # the peak learning rate
  weight_decay: 0.3 # strong, since most tables are small for a network
