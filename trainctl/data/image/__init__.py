"""Images: decoding, caching, augmentation and preprocessing."""
