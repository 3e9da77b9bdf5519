# Word embeddings, a convolution and a linear head, for texts, or for texts with images.
_target_: trainctl.models.SmallText
num_classes: null # the number of outputs; null takes it from the data
vocab_size: null # the number of different tokens; null takes it from the data
width: 64 # the size of an embedding
dropout: 0.3 # the dropout rate on the embeddings and before the head
