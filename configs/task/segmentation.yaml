# A class for each pixel: cross-entropy and mIoU.
_target_: trainctl.tasks.Segmentation
dice: 0.0 # the weight of a soft Dice loss beside the cross-entropy
class_weights: null # of each class's pixels in the loss: a list, a mapping from class names, or balanced
tiles: auto # whether predict cuts a photo into tiles of the training photos' size; auto does for very large ones
