# Text for a language model: plain, or prompts with responses.
_target_: trainctl.data.text_corpus
train: ??? # a text file; with a Hugging Face tokenizer also a folder of them, or a table such as JSON Lines
val: null # validation text; null holds out part of train
test: null # test data, scored at the end with the best weights
val_fraction: 0.05 # the share held out if there is no val; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
tokenizer: characters # a token for each character, for up to 1 GiB of text; or a Hugging Face tokenizer's name
sequence_length: 128 # tokens in a sample
streams: null # cut the characters into this many parts that are read side by side, in order; null shuffles the samples
eval_context: 0 # tokens that a validation sample reads before those that are scored
text_column: text # the column of a table of documents
prompt_column: prompt # the prompts' column, in a table of prompts and responses
response_column: response # the responses' column, which alone counts in the loss; completion is found too
prompt_separator: "\n" # put between a prompt and its response, unless the tokenizer has a chat template
encoding: null # the file's text encoding, such as cp1252; null detects it
delimiter: null # between cells: a character, or comma | semicolon | tab | space | none; null detects it
