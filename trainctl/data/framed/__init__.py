"""What data with masks and data with boxes share: splits, the frame, augmentation and the scan for faults."""
