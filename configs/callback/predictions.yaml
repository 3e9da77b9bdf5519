# Show validation samples beside their predictions at each evaluation, as pictures or text.
_target_: trainctl.callbacks.Predictions
count: 8 # samples, up to 64; the same ones each time
