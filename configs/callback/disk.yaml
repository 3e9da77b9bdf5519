# Log how fast the machine reads from and writes to its disks.
_target_: trainctl.callbacks.DiskMonitor
disk: null # a disk or partition, such as nvme0n1; null adds up all disks
