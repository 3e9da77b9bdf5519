# Log how fast the machine receives and sends over the network.
_target_: trainctl.callbacks.NetworkMonitor
interface: null # such as eth0; null adds up all but loopback
