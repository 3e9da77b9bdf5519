# Any torch Dataset of (input, label), by _target_.
_target_: trainctl.data.TorchDataset
train: ??? # data.train._target_=my_module.MyDataset, with its arguments beside it
val: null # a validation dataset, also by _target_, or several by name
test: null # test data, scored at the end with the best weights
classes: null # names by index; null takes the dataset's .classes, or numbers the model's outputs
val_fraction: null # hold out this share of train, if there is no val
split_seed: 0 # decides which samples are held out; the run's `seed` does not
collate: null # data.collate._target_=my_module.pad, a function from a list of samples to a batch; null stacks them
