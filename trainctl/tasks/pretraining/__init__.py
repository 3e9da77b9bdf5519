"""Learning from image-text pairs without labels."""
