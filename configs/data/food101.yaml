# Food-101: 75,750 + 25,250 photos of 101 dishes, downloaded once (5 GB).
_target_: trainctl.data.Food101
root: null # the food-101 folder, or one that holds it or its archive; null downloads to ~/.cache/trainctl
image_size: null # a side, or [height, width]; null takes a pretrained model's, else the images' own up to 224
train_image_size: null # another size for the images that are trained on; null is image_size
crop_ratio: null # evaluate on this share of the short side, such as 0.875; null is the pretrained model's, or 1
interpolation: null # nearest | bilinear | bicubic | lanczos; null is the pretrained model's, or bilinear
channels: 3 # 3 for colour, 1 for grey
mean: null # to subtract from pixels in [0, 1]; null is the pretrained model's, or ImageNet's
std: null # to divide pixels by; null is the pretrained model's, or ImageNet's
pixel_range: null # [black, white] in 16-bit and float images; null finds them in the training images
skip_damaged: false # decode every image at the start, and leave out and count those that fail
cache: false # keep the decoded images on disk, for later epochs and runs; it never changes a result
augment: # of training images; or any transform of a uint8 image, by _target_
  crop: true # a random part of the image, scaled to image_size; inception takes torchvision's RandomResizedCrop
  flip: true # mirror half of them
  min_area: 0.35 # a crop keeps at least this share of the largest one that fits; with inception, of the image
  policy: null # trivial_augment, or timm's RandAugment such as rand-m9-mstd0.5-inc1
  color_jitter: null # vary brightness, contrast and saturation by up to this, such as 0.4; or a list of those and the hue
  erase: null # share of the images in which a random box is filled with the mean colour
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
