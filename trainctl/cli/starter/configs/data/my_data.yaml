# The pictures of shapes in my_dataset.py.
_target_: trainctl.data.TorchDataset
train:
  _target_: my_dataset.Shapes
  size: 1200 # pictures
  augment: true # mirror half of them
val:
  _target_: my_dataset.Shapes
  size: 300 # pictures
  seed: 1 # other ones than in training
