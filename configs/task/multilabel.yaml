# Any number of classes per sample: binary cross-entropy and F1.
_target_: trainctl.tasks.MultiLabel
loss: null # another loss by _target_; null is binary cross-entropy
metrics: null # besides f1 and f1_micro: a list from f1_weighted, precision, recall, auroc, map; or NAME._target_
train_metrics: false # measure training batches too
class_weights: null # of each class's positive samples: a list, a mapping from class names, or balanced
threshold: 0.5 # a class is predicted when its probability is above this
