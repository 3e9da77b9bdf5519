# Any detector of torchvision, with or without its COCO weights.
_target_: trainctl.models.torchvision_detector
name: fasterrcnn_resnet50_fpn_v2 # or retinanet_resnet50_fpn_v2, fcos_resnet50_fpn, ssd300_vgg16, ...
num_classes: null # with the background; null takes it from the data
pretrained: true # download the weights; a name such as COCO_V1 picks others
options: {} # further arguments for torchvision, such as {box_detections_per_img: 300}
