# Delete random rows and columns of pixels, for smaller and faster batches.
_target_: trainctl.algorithms.ColOut
p_row: 0.15 # share of the rows to delete
p_col: 0.15 # share of the columns to delete
batch: true # one draw for the whole batch; false draws for each image
fixed_targets: false # true says that nothing else in a batch depends on where the pixels are
