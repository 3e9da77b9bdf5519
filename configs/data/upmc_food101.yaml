# UPMC Food-101 as Kaggle has it: photos of dishes with the titles of their web pages. Use it with model=vilt.
_target_: trainctl.data.UPMCFood101
root: ??? # holds images/ and texts/, and may hold split.json and class_idx.json
encoding: null # of the title files, such as cp1251; null detects it
allow_absent_images: false # take an image file that is not there as a missing image, and not as a mistake
mean: null # to subtract from pixels in [0, 1]; null is the pretrained model's, or ImageNet's
std: null # to divide pixels by; null is the pretrained model's, or ImageNet's
pixel_range: null # [black, white] in 16-bit and float images; null finds them in the training images
skip_damaged: false # decode every image at the start, and leave out and count those that fail
cache: false # keep the decoded images on disk, for later epochs and runs; it never changes a result
image_size: 384 # the short side; the long one is at most 5/3 of it
keep_aspect: true # images keep their shapes and are padded; false crops them to a square
augment: # of training images; or any transform of a uint8 image, by _target_
  crop: false # a random square of the image
  flip: false # mirror half of them
  min_area: 0.35 # a crop keeps at least this share of the largest one that fits
tokenizer: google-bert/bert-base-uncased # a Hugging Face tokenizer's name or folder
max_length: 512 # tokens; a longer text is cut, and a batch is padded only to its longest
missing: # which samples lose their text or their image; drawn once, from the seed
  ratio: 0.0 # the share of each split, counting those that lack one in the files
  type: both # both | text | image
  image_share: 0.5 # with both, the share of them that lose the image
  simulate: false # each time a complete training sample is read, drop nothing, its text or its image at random
  train: {ratio: null, type: null} # another ratio or type for the training split; null follows the keys above
  val: {ratio: null, type: null} # the same for the validation split
  test: {ratio: null, type: null} # the same for the test split
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds
