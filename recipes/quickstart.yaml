# A small CNN on the Fashion-MNIST sample that ships with trainctl. These are also the defaults.
defaults:
  - override /model: small_cnn
  - override /data: fashion_sample
  - override /optimizer: adamw
  - override /scheduler: cosine
