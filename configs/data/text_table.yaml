# Your texts, with their labels, in a table. Use it with model=small_text.
_target_: trainctl.data.TextTable
train: ??? # a CSV, TSV, JSON Lines or Parquet file
val: null # validation data, or several sets by name; null holds out part of train
test: null # test data, scored at the end with the best weights
header: null # whether the first row is a header, when all columns are given by position; null detects it
encoding: null # the file's text encoding, such as cp1251; null detects it
delimiter: null # between cells: a character, or comma | semicolon | tab | space | none; null detects it
text_column: text # the texts' column: a name, or a position from 0
label_column: label # the labels' column, or a list with one column per class (0 or 1) or per number
label_separator: null # between the labels of one cell in task=multilabel; null finds | or ; or a comma
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
tokenizer: null # a Hugging Face tokenizer's name or folder; null makes a vocabulary of the training words
max_length: 256 # tokens; a longer text is cut
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
group_column: null # samples with the same value here stay on one side of a split
group_pattern: null # a regular expression that finds the group in that column
