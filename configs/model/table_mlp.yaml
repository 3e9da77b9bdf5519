# A multilayer perceptron on embeddings of a row's categories and numbers. Use it with data=table.
_target_: trainctl.models.TableMLP
num_classes: null # the number of outputs; null takes it from the data
width: null # of a hidden layer; null is 128, or 32 for fewer than 1,000 rows
depth: 2 # hidden layers
embedding_size: 8 # of each category and each number
frequency_scale: null # higher lets a number have finer steps, and 0 gives it no embedding; null is 5, or 0 below 10,000 rows
dropout: 0.2 # the dropout rate after each hidden layer
