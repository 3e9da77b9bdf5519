# A segmentation model of segmentation-models-pytorch, on any timm backbone.
_target_: trainctl.models.smp_model
name: fpn # the decoder: fpn, unet, unetplusplus, deeplabv3plus, linknet, segformer, upernet, ...
backbone: mobilenetv3_large_100.ra_in1k # the timm model that is the encoder
num_classes: null # the number of outputs; null takes it from the data
pretrained: true # download the backbone's weights
options: {} # further arguments for the library, such as {decoder_channels: [128, 64, 32, 16, 16]}
