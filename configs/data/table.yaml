# A table of numbers, categories and dates, of which one column is the label. Use it with model=table_mlp.
_target_: trainctl.data.Table
train: ??? # a CSV, TSV, JSON Lines or Parquet file
val: null # validation data, or several sets by name; null holds out part of train
test: null # test data, scored at the end with the best weights
header: null # whether the first row names the columns; null tells by its cells
encoding: null # the file's text encoding, such as cp1251; null detects it
delimiter: null # a character, or comma | semicolon | tab | space; null finds it
label_column: label # a name, or a position from 0; or a list: one column per class (0 or 1) or per number
label_separator: null # between the labels of one cell in task=multilabel; null finds | or ; or a comma
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
column_names: null # a list of names for a table without a header; null numbers its columns from 0
number_columns: null # columns to take as numbers, whatever they look like; `trainctl check` shows what is inferred
category_columns: null # columns to take as categories
date_columns: null # columns to take as dates
ignore_columns: null # columns to leave out
gaps: null # the cells that stand for a missing value, besides an empty one; null is ?, NA, N/A, #N/A, NaN and null
decimal: null # point | comma, for numbers such as 1,234; null finds it in each table
day_first: null # whether 01/02/2024 is in February; null finds that in each table
min_category_count: 3 # a rarer category counts as unseen
unseen_rate: 0.02 # share of the categories that training hides, so that the model can take an unseen one
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
group_column: null # samples with the same value here stay on one side of a split; it is no input
group_pattern: null # a regular expression that finds the group in that column
