# Word embeddings, a convolution and a linear head, for texts, or for texts with images.
_target_: trainctl.models.SmallText
num_classes: null # null takes it from the data
vocab_size: null # null takes it from the data
width: 64 # of an embedding
dropout: 0.3 # on the embeddings and before the head
