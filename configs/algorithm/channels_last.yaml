# Insist on the faster channels-last layout, which the default uses only where it can.
_target_: trainctl.algorithms.ChannelsLast
