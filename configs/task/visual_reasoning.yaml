# Classifying a sentence about two images, with accuracy and consistency. Use it with data=image_pairs.
_target_: trainctl.tasks.VisualReasoning
metrics: [] # besides those two, as in task=classification
train_metrics: false # compute the metrics on training batches too
class_weights: null # balanced, a list by class index, or a dict by class name
