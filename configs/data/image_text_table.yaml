# Pairs of an image and a text, with their labels, in a table. Use it with model=vilt or small_text.
_target_: trainctl.data.ImageTextTable
train: ??? # a CSV, TSV, JSON Lines or Parquet file
val: null # validation data, or several sets by name; null holds out part of train
test: null # test data, scored at the end with the best weights
header: null # whether the first row is a header, when all columns are given by position; null detects it
encoding: null # the file's text encoding, such as cp1251; null detects it
delimiter: null # between cells: a character, or comma | semicolon | tab | space | none; null detects it
image_column: image # a name, or a position from 0; an empty cell is a missing image
root: null # the folder that image paths start from; null is the table's
text_column: text # the texts' column: a name, or a position from 0
label_column: label # the labels' column, or a list with one per class (0 or 1) or per number; null for task=pretraining
label_separator: null # between the labels of one cell in task=multilabel; null finds | or ; or a comma
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
image_size: null # a side, or [height, width]; null takes a pretrained model's, else the images' own up to 224
keep_aspect: false # for model=vilt: image_size is the short side, and images keep their shapes
channels: 3 # 3 for colour, 1 for grey
mean: null # to subtract from pixels in [0, 1]; null is the pretrained model's, or ImageNet's
std: null # to divide pixels by; null is the pretrained model's, or ImageNet's
pixel_range: null # [black, white] in 16-bit and float images; null finds them in the training images
skip_damaged: false # decode every image at the start, and leave out and count those that fail
cache: false # keep the decoded images on disk, for later epochs and runs; it never changes a result
augment: # of training images; or any transform of a uint8 image, by _target_
  crop: false # a random part of the image, scaled to image_size
  flip: false # mirror half of them
  min_area: 0.35 # a crop keeps at least this share of the largest one that fits
tokenizer: null # a Hugging Face tokenizer's name or folder; null makes a vocabulary of the training words
max_length: 256 # tokens; a longer text is cut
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
folds: 5 # the number of folds; the word groups makes one fold per group
group_column: null # samples with the same value here stay on one side of a split
group_pattern: null # a regular expression that finds the group in that column, or else in the image's path
