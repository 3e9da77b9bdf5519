# Blur before every downsampling, so that small shifts of an image matter less.
_target_: trainctl.algorithms.BlurPool
replace_convs: true # blur at strided convolutions
replace_maxpools: true # blur at max-pools
blur_first: true # false runs the convolution at stride 1 and blurs afterwards, which costs more
min_channels: 16 # convolutions with fewer inputs, such as an RGB stem, are left alone
