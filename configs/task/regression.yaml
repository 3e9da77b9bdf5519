# One or several numbers per sample: mean squared error, scored by the mean absolute error.
_target_: trainctl.tasks.Regression
loss: null # another loss by _target_, such as torch.nn.HuberLoss; null is the mean squared error
metrics: null # besides mae: a list from mse, rmse, r2, pearson, spearman; or NAME._target_
train_metrics: false # measure training batches too
