# Your images with boxes, for detection.
_target_: trainctl.data.BoxFolder
root: ??? # a folder in the layout of COCO, YOLO or Pascal VOC; or its data.yaml or JSON file
label_spellings: null # merge | keep, for VOC's names that differ only in case, width or a final full stop
val: null # validation data in another place, or several such by name
test: null # test data, scored at the end with the best weights
image_size: null # the long side, or [height, width], rounded up to multiples of 32; null follows the boxes, up to 640
pixel_range: null # [black, white] in 16-bit and float images; null finds them in the training images
encoding: null # of the text files; null detects it
skip_damaged: false # decode every image at the start, and leave out the samples that have a fault
augment: # of each training image together with its boxes
  flip: false # mirror half of them from left to right
  vertical_flip: false # mirror half of them from top to bottom
  zoom: null # the range of a factor on the size, such as [0.75, 1.5]; what overflows is cropped at random
  color: 0.0 # how far brightness, contrast and saturation vary
val_fraction: 0.1 # share of the training samples held out if there is no validation split; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
fold: null # validate on this fold of the training samples, from 0; all sweeps over them
folds: 5 # the number of folds; the word groups makes one fold per group
group_pattern: null # a regular expression that finds the group in an image's path, such as its video
