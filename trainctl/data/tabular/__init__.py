"""A table whose columns of numbers, categories and dates are the input of a model."""
