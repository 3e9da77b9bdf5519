"""Image-text retrieval with a model that scores pairs."""
