# A Hugging Face data set of images or texts, from the hub or from local files.
_target_: trainctl.data.HFDataset
path: ??? # a name on the hub, a folder or a file
name: null # its configuration, if it has several
train: train # the name of the split to train on
val: null # the name of the validation split, or several; null finds one called validation or the like
test: null # the name of the test split; null takes one called test, if it has labels
image_column: null # with both null, the input is the image column, or else the text
text_column: null # name both to use both
label_column: label # the labels' column, or a list with one column per class (0 or 1) or per number
label_separator: null # between the labels of one cell in task=multilabel; null finds | or ; or a comma
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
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
  crop: false # a random part of the image, scaled to image_size; inception takes torchvision's RandomResizedCrop
  flip: false # mirror half of them
  min_area: 0.35 # a crop keeps at least this share of the largest one that fits; with inception, of the image
  policy: null # trivial_augment, or timm's RandAugment such as rand-m9-mstd0.5-inc1
  color_jitter: null # vary brightness, contrast and saturation by up to this, such as 0.4; or a list of those and the hue
  erase: null # share of the images in which a random box is filled with the mean colour
tokenizer: null # a Hugging Face tokenizer's name or folder; null makes a vocabulary of the training words
max_length: 256 # tokens; a longer text is cut
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
group_column: null # samples with the same value here stay on one side of a split
group_pattern: null # a regular expression that finds the group in that column
