# ViLT with a head that classifies a sentence about two images. Needs the finetune extra.
_target_: trainctl.models.ViltForVisualReasoning
pretrained: dandelin/vilt-b32-mlm # a ViLT or a ViT, by hub name or folder; a run of this model; null for random weights
text_embeddings: google-bert/bert-base-uncased # the BERT that supplies them when pretrained is a ViT
options: {} # with pretrained=null, changes to ViLT-B/32's shape, such as {hidden_size: 192, num_hidden_layers: 6}
prompts: none # input (extra tokens) | attention (extra keys and values) | none
prompt_length: 16 # tokens in each prompted layer
prompt_layers: 6 # the first this many layers get prompts
dropout: 0.1 # the dropout rate, also in frozen layers
