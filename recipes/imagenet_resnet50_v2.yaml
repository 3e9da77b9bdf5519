# ResNet-50 on ImageNet as torchvision's V2 weights were trained (published: 80.9%): add data.root=DIR.
defaults:
  - /algorithm: [mixup_or_cutmix, label_smoothing, ema]
  - override /model: resnet50
  - override /data: image_folder
  - override /optimizer: sgd
  - override /scheduler: cosine

max_duration: 600ep # the cosine and the average stretch to any length
batch_size: 1024 # published on 8 GPUs
microbatch_size: auto # split the batch if the device runs out of memory

loader:
  repeats: 4 # a batch holds 256 images, each augmented four ways

data:
  image_size: 224 # for evaluation
  train_image_size: 176 # crops enlarge objects, so training on smaller ones matches their size in evaluation
  crop_ratio: 0.9655 # evaluate on the centre of 232 pixels
  augment:
    crop: inception # torchvision's RandomResizedCrop
    min_area: 0.08 # of the whole image
    flip: true # mirror half of them
    policy: trivial_augment # one random operation at a random strength
    erase: 0.1 # share of the images that lose a box

optimizer:
  lr: 0.5 # for 1,024 samples
  momentum: 0.9 # the usual
  weight_decay: 2.0e-5 # on biases too

param_groups:
  norms: {weight_decay: 0.0} # but not on BatchNorm

scheduler:
  warmup: 5ep # in five steps
  initial: 0.01 # from 1% of the rate
  interval: 1ep # the rate changes once an epoch

algorithm:
  mixup_or_cutmix:
    mixup_alpha: 0.2 # mild mixing
    cutmix_alpha: 1.0 # any size of box
  label_smoothing:
    smoothing: 0.1 # the usual
  ema:
    update_interval: 0.0000426dur # 32 steps of the 751,200
    half_life: 0.02702dur # each update keeps 0.998908, which torchvision too scales with the run's length
    ema_start: 0.008333dur # 5 epochs of 600
