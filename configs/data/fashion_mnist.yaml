# Fashion-MNIST: 60,000 + 10,000 grey images of clothes, downloaded once.
_target_: trainctl.data.FashionMNIST
root: null # a folder with the four IDX files, or to download them to; null is ~/.cache/trainctl
image_size: null # resize to this side; null keeps 28 pixels
val_fraction: null # hold out this share of the training set; null validates on the test split
split_seed: 0 # decides which samples are held out; the run's `seed` does not
augment: # of training images; or any transform of a uint8 image, by _target_
  crop: false # shift by up to padding pixels
  flip: false # mirror half of them; alternate mirrors each in every second epoch
  padding: 2 # pixels
  padding_mode: zeros # what a shift brings in: zeros (black) | reflect
  policy: null # trivial_augment, or timm's RandAugment such as rand-m9-mstd0.5-inc1
  color_jitter: null # vary brightness, contrast and saturation by up to this, such as 0.4; or a list of those and the hue
  erase: null # share of the images in which a random box is filled with the mean colour
