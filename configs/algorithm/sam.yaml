# Seek flat minima, at the cost of two passes a step.
_target_: trainctl.algorithms.SAM
rho: 0.05 # how far uphill the second gradient is taken
epsilon: 1.0e-12 # added to the gradient's norm
interval: 1 # apply SAM every this many steps; the others are ordinary steps
