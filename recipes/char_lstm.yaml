# A character-level LSTM on your text (data.train=FILE), with truncated back-propagation through time.
defaults:
  - override /task: recurrent_language_modeling
  - override /model: char_lstm
  - override /data: text_corpus
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 1e7tok # about ten passes over a text of one megabyte
eval_interval: 0.1dur # each also leaves generated text in the run's samples/ folder
batch_size: 32 # streams of text that are read side by side

data:
  sequence_length: 64 # how far back the gradient reaches; the state reaches further
  streams: ${batch_size} # each step continues every stream
  eval_context: 64 # validation samples start from an empty state, and warm it up on this many tokens

optimizer:
  lr: 0.005 # the peak learning rate

grad_clip:
  threshold: 1.0 # recurrent gradients can explode
