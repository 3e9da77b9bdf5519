# Evaluate and save a moving average of the weights.
_target_: trainctl.algorithms.EMA
half_life: 0.05dur # after this long, a step's weights count half
smoothing: null # the old average's share in each update, such as 0.999; it takes the place of half_life
ema_start: 0dur # the raw weights are used until then
update_interval: null # null is 1ba, or 1ep for a half_life in ep
