# ResNet-50 on ImageNet by Composer's Mild recipe (published: 75% to 78%, by length): add data.root=DIR.
defaults:
  - /algorithm: [blurpool, kaiming_init, head_bias_init, progressive_resizing, label_smoothing, ema]
  - override /model: resnet50
  - override /data: image_folder
  - override /optimizer: decoupled_sgdw
  - override /scheduler: cosine

seed: 17 # Composer's
max_duration: 36ep # the recipe is meant for runs of up to 60 epochs
batch_size: 2048 # published on 8 GPUs
microbatch_size: auto # split the batch if the device runs out of memory

task:
  loss:
    _target_: trainctl.tasks.BinaryCrossEntropy
    sum_classes: true # the rate is meant for the sum

data:
  image_size: 224 # for evaluation
  train_image_size: 176 # the full size of progressive resizing
  crop_ratio: 0.9655 # evaluate on the centre of 232 pixels
  augment:
    crop: inception # torchvision's RandomResizedCrop
    min_area: 0.08 # of the whole image
    flip: true # mirror half of them

optimizer:
  lr: 2.048 # 0.001 per sample of the batch
  momentum: 0.875 # Composer's
  weight_decay: 5.0e-4 # on every parameter

scheduler:
  warmup: 8ep # whatever the run's length

algorithm:
  kaiming_init:
    uniform_batchnorm: true # in place of ones
  progressive_resizing:
    initial_scale: 0.5 # 88 pixels
    delay_fraction: 0.4 # share of the run at that size
    finetune_fraction: 0.2 # share of the run at 176 pixels
  label_smoothing:
    smoothing: 0.08 # a little less than usual
  ema:
    half_life: 100ba # an average of the last few hundred steps
    update_interval: 0.0008875dur # 20 steps of the 22,536
