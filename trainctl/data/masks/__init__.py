"""Images with a mask each, for semantic segmentation."""
