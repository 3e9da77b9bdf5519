# Starting from trained weights, and training parts of a model differently.
# A pattern names a module or parameter from the top, such as layer4 or '*.bias'. head, backbone and norms fit any model.
load_weights: null # a run, a checkpoint or a weights file; or {path: ..., skip: [patterns], rename: {old: new}}
inherit: [] # keys that take the values of the run in load_weights unless they are typed, such as [model]
freeze: null # a pattern, a list of them, or each with its end, such as {backbone: 2ep}
param_groups: {} # by pattern: lr or lr_scale, weight_decay, scheduler, options; such as {backbone: {lr_scale: 0.1}}
layer_decay: null # each layer's rate as a share of that of the layer above, such as 0.75
decay_norm_and_bias: true # false spares biases and normalisation layers the weight decay
