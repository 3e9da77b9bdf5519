# A small convolutional generator and discriminator, for task=gan.
_target_: trainctl.models.DCGAN
input_shape: null # of an image; null takes it from the data
latent_size: 64 # numbers of noise behind each image
width: 32 # channels next to the image; they double as its sides halve
