"""Pre-training on image-text pairs without labels."""
