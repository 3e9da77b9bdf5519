"""Tasks with an input and a target: classification, multi-label classification and regression."""
