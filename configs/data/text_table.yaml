# Your texts, with their labels, in a table. Use it with model=small_text.
_target_: trainctl.data.TextTable
train: ??? # a CSV, TSV, JSON Lines or Parquet file
val: null # likewise, or several by name
test: null # likewise; scored at the end with the best weights
header: null # with all columns given by number, whether the first row is a header; null tells by its words
encoding: null # such as cp1251; null detects it
delimiter: null # a character, or comma | semicolon | tab | space | none; null finds it
text_column: text # a name, or a position from 0
label_column: label # or a list: one column per class (0 or 1) or per number
label_separator: null # between the labels of one cell in task=multilabel; null finds | or ; or a comma
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
tokenizer: null # a Hugging Face tokenizer's name or folder; null makes a vocabulary of the training words
max_length: 256 # tokens; a longer text is cut
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # another number holds out other samples; `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # how many, or groups for one per group
group_column: null # samples with the same value here stay on one side of a split
group_pattern: null # a regular expression that finds the group in that column
