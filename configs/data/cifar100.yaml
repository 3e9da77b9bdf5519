# CIFAR-100: 50,000 + 10,000 colour images, downloaded once.
_target_: trainctl.data.CIFAR100
root: null # the archive's files, or train/ and test/ class folders; null downloads to ~/.cache/trainctl
image_size: null # resize to this side; null keeps 32 pixels
val_fraction: null # hold out this share of the training set; null validates on the test split
split_seed: 0 # decides which samples are held out; the run's `seed` does not
augment: # of training images; or any transform of a uint8 image, by _target_
  crop: true # shift by up to padding pixels
  flip: true # mirror half of them; alternate mirrors each in every second epoch
  padding: 4 # pixels
  padding_mode: zeros # what a shift brings in: zeros (black) | reflect
  policy: null # trivial_augment, or timm's RandAugment such as rand-m9-mstd0.5-inc1
  color_jitter: null # vary brightness, contrast and saturation by up to this, such as 0.4; or a list of those and the hue
  erase: null # share of the images in which a random box is filled with the mean colour
