# One class per sample: cross-entropy and accuracy.
_target_: trainctl.tasks.Classification
loss: null # another loss by _target_; null is cross-entropy
metrics: null # besides accuracy: a list from f1, precision, recall, auroc, top5, balanced_accuracy; or NAME._target_
train_metrics: false # measure training batches too
class_weights: null # in the loss: a list, a mapping from class names, or balanced
tta: null # outside training, average the logits over views of an image: mirror (2 passes) or mirror_shift (6)
tta_below: null # take those views only of images whose plain answer has less than this probability
