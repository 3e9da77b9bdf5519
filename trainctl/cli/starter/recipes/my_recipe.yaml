# The bundled quickstart, with this project's model, data and callback.
defaults:
  - quickstart
  - /callback: [good_enough]
  - override /model: my_model
  - override /data: my_data

max_duration: 6ep # unless the callback stops it sooner
batch_size: 32 # samples per optimizer step

optimizer:
  lr: 0.01 # the peak
