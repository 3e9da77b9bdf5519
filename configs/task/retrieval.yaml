# Ranking images for a text and texts for an image, with recall both ways. Use it with data=captions.
_target_: trainctl.tasks.Retrieval
