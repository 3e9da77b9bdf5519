# Images in tar shards, as WebDataset lays them out (0001.jpg with 0001.cls), on disk or at a URL.
_target_: trainctl.data.WebDataset
train: ??? # a path or URL such as 'shards/train-{000..127}.tar', a glob, a folder of tars, or a list of those
val: null # likewise, or several such by name
test: null # likewise; scored at the end with the best weights
image_key: null # the extension of a sample's image, such as jpg; null takes its only image
label_key: cls # the extension of the file with a sample's label
label_field: null # the label's field, if that file is a JSON object
classes: null # names for the labels 0, 1, 2...: a list, or a text file with one on each line
shuffle_gb: 4 # gigabytes of images that are shuffled together; the cache should hold twice as much
image_size: null # a side, or [height, width]; null takes a pretrained model's, else the images' own up to 224
train_image_size: null # another size for the images that are trained on; null is image_size
crop_ratio: null # evaluate on this share of the short side, such as 0.875; null is the pretrained model's, or 1
interpolation: null # nearest | bilinear | bicubic | lanczos; null is the pretrained model's, or bilinear
channels: 3 # 3 for colour, 1 for grey
mean: null # to subtract from pixels in [0, 1]; null is the pretrained model's, or ImageNet's
std: null # to divide them by; likewise
pixel_range: null # [black, white] in 16-bit and float images; null finds them in the training images
skip_damaged: false # decode every image at the start, and leave out those that fail and damaged shards
cache: false # keep the decoded images on disk, for later epochs and runs; it never changes a result
augment: # of training images; or any transform of a uint8 image, by _target_
  crop: false # a random part of the image, scaled to image_size; inception takes torchvision's RandomResizedCrop
  flip: false # mirror half of them
  min_area: 0.35 # a crop keeps at least this share of the largest one that fits; with inception, of the image
  policy: null # trivial_augment, or timm's RandAugment such as rand-m9-mstd0.5-inc1
  color_jitter: null # vary brightness, contrast and saturation by up to this, such as 0.4; or a list of those and the hue
  erase: null # share of the images in which a random box is filled with the mean colour
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # another number holds out other samples; `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # how many, or groups for one per group
group_pattern: null # a regular expression that finds the group in an image's name, SHARD/FILE, such as its subject
