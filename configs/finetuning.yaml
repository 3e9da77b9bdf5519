# Starting from trained weights, and training parts of a model differently.
