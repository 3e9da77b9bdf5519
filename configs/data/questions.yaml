# Questions about images, with their answers: VQAv2 in data.root, or a table in data.train.
_target_: trainctl.data.Questions
root: null # VQAv2's folder; with a table, the folder that image paths start from (null is the table's)
train_on_val: false # VQAv2's published split, which also trains on val2014 except for 1,000 of its images
min_answer_count: null # how often an answer must occur for the model to have it; null is 9 for VQAv2, and else 1
train: null # a CSV, TSV, JSON Lines or Parquet file to train on, in place of the published set
val: null # validation data, or several sets by name; null holds out part of train
test: null # test data, scored at the end with the best weights
header: null # whether the first row is a header, when all columns are given by position; null detects it
encoding: null # the file's text encoding, such as cp1251; null detects it
delimiter: null # between cells: a character, or comma | semicolon | tab | space | none; null detects it
image_column: image # the column of image paths: a name, or a position from 0
text_column: question # the texts' column: a name, or a position from 0
label_column: answer # the answers' column, or a list of columns with one answer each
label_separator: null # between several answers in one cell; null takes a cell as one answer
image_size: 384 # the short side; the long one is at most 5/3 of it
keep_aspect: true # images keep their shapes and are padded; false crops them to a square
mean: null # to subtract from pixels in [0, 1]; null is the pretrained model's, or ImageNet's
std: null # to divide pixels by; null is the pretrained model's, or ImageNet's
pixel_range: null # [black, white] in 16-bit and float images; null finds them in the training images
skip_damaged: false # decode every image at the start, and leave out and count those that fail
cache: false # keep the decoded images on disk, for later epochs and runs; it never changes a result
augment: # of training images: any transform of a uint8 image, by _target_; false for none
  _target_: trainctl.data.ViltRandAugment
  operations: 2 # drawn for each image
  magnitude: 9 # their strength, from 0 to 30
tokenizer: google-bert/bert-base-uncased # a Hugging Face tokenizer's name or folder; null makes a vocabulary of words
max_length: 40 # tokens; a longer text is cut, and a batch is padded only to its longest
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
group_column: null # samples with the same value here stay on one side of a split; null keeps those of one image there
group_pattern: null # a regular expression that finds the group in that column, or else in the image's path
