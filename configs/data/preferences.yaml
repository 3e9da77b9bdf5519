# Prompts with a chosen and a rejected reply, or pairs of whole dialogues.
_target_: trainctl.data.Preferences
train: ??? # a JSON, JSON Lines, CSV or Parquet file
val: null # a validation file, in any layout; null holds out part of train
test: null # test data, scored at the end with the best weights
val_fraction: 0.05 # the share held out if there is no val; 0 for none
split_seed: 0 # decides which samples are held out; the run's `seed` does not
tokenizer: ??? # a Hugging Face tokenizer's name or folder, with its chat template
chat_template: null # a Jinja file, in place of the tokenizer's own template
added_tokens: null # texts that become one new token each, such as ['<answer>']
sequence_length: null # a longer dialogue loses its end; null is 2048 tokens, or the model's positions if those are fewer
messages_column: null # the list of turns; null finds messages, conversations or conversation
prompt_column: null # the user's prompt; null finds instruction, prompt, question, query, input or text
input_column: null # text that goes under the prompt; null finds input or context
system_column: null # the system prompt; null finds system or system_prompt
chosen_column: null # the preferred reply; null finds chosen
rejected_column: null # the other reply; null finds rejected
encoding: null # the file's text encoding, such as cp1252; null detects it
delimiter: null # between cells: a character, or comma | semicolon | tab | space | none; null detects it
