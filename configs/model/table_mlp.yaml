# A multilayer perceptron on embeddings of a row's categories and numbers. Use it with data=table.
_target_: trainctl.models.TableMLP
num_classes: null # null takes it from the data
width: 128 # of a hidden layer
depth: 2 # hidden layers
embedding_size: 8 # of each category and each number
frequency_scale: 1.0 # higher lets a number have finer steps; 0 gives numbers no embedding
dropout: 0.1 # after each hidden layer
