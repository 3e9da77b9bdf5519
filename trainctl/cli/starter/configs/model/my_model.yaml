# The network in my_model.py.
_target_: my_model.MyModel
width: 16 # channels of the first convolution
