# An LSTM over tokens, for task=recurrent_language_modeling.
_target_: trainctl.models.CharLSTM
vocab_size: null # the number of different tokens; null takes it from the data
embedding_size: 64 # numbers for each token
hidden_size: 256 # units in each layer
layers: 2 # stacked LSTMs
dropout: 0.0 # the dropout rate after each layer
