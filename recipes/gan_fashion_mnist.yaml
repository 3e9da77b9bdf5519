# A small DCGAN on Fashion-MNIST. Each evaluation leaves a picture in the run's samples/ folder.
defaults:
  - override /task: gan
  - override /model: dcgan
  - override /data: fashion_mnist
  - override /optimizer: adamw
  - override /scheduler: constant

max_duration: 10ep # a step updates the discriminator, then the generator
batch_size: 64 # real images per step, and as many generated ones

optimizer: # each of the two networks gets one
  lr: 0.001 # this small model learns sooner than at the DCGAN paper's 2e-4
  betas: [0.5, 0.999] # as in that paper; more momentum makes the two oscillate
  weight_decay: 0.0 # plain Adam
