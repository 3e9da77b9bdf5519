# A box and a class for each object: the detector's own losses, and COCO's mAP.
_target_: trainctl.tasks.Detection
threshold: 0.5 # predict gives the boxes whose confidence is above this
