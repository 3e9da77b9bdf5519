# Files of any kind in one folder per class, read by your own trainctl.Preprocessor.
_target_: trainctl.data.ClassFolders
root: ??? # class folders, or train/, val/ and test/ folders of them
preprocessor: ??? # data.preprocessor._target_=my_module.MyPreprocessor, with its arguments beside it
val: null # class folders in another place, or several such by name
test: null # test data, scored at the end with the best weights
skip_damaged: false # read every file at the start, and leave out and count those that fail
label_type: null # single | multi | number; null follows the task
label_spellings: null # merge | keep, for labels that differ only in case, width or a final full stop
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
group_pattern: null # a regular expression that finds the group in a file's path, such as its subject
