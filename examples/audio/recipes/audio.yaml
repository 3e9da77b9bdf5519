# WAV clips in class folders: trainctl fit +recipe=audio data.root=DIR
defaults:
  - /algorithm: [label_smoothing]
  - override /data: class_folders
  - override /optimizer: adamw
  - override /scheduler: cosine

max_duration: 25ep
batch_size: 16

data:
  preprocessor:
    _target_: audio.LogMel
    sample_rate: 8000 # clips at other rates are resampled
    bands: 40
    max_seconds: 10.0 # the rest of a longer clip is left out

model:
  _target_: audio.ClipClassifier
  bands: ${data.preprocessor.bands}

optimizer:
  lr: 0.002
