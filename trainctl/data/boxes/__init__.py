"""Images with boxes, for object detection."""
