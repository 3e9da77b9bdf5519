# ResNet-50 on CIFAR-10, with progressive resizing, MixUp and label smoothing.
defaults:
  - /algorithm: [progressive_resizing, mixup, label_smoothing]
  - override /model: resnet50
  - override /data: cifar10
  - override /optimizer: decoupled_sgdw
  - override /scheduler: cosine

max_duration: 90ep # the schedules stretch to any length
batch_size: 256 # samples per optimizer step
microbatch_size: auto # split the batch if the device runs out of memory

model:
  stem: cifar # keeps the 32 pixels, where ImageNet's stem would leave 8

optimizer:
  lr: 0.2 # 0.1 per 128 samples
  momentum: 0.9 # the usual
  weight_decay: 1.0e-4 # equals torch's 5e-4 at this rate

scheduler:
  warmup: 0.05dur # 4.5 epochs of 90

algorithm:
  progressive_resizing:
    initial_scale: 0.5 # 16 pixels
  mixup:
    alpha: 0.2 # mild mixing
  label_smoothing:
    smoothing: 0.1 # the usual
