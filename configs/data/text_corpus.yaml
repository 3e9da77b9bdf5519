# A plain text file, for a language model.
_target_: trainctl.data.TextCorpus
train: ??? # the file, of up to 1 GiB
val: null # another file; null holds out the end of train
test: null # another file; scored at the end with the best weights
val_fraction: 0.05 # the share held out if there is no val; 0 for none
tokenizer: characters # a token for each character of the training text, and one for all others
sequence_length: 128 # tokens in a sample
streams: null # cut the text into this many parts that are read side by side, in order; null shuffles the samples
eval_context: 0 # tokens that a validation sample reads before those that are scored
encoding: null # such as cp1252; null finds it out
