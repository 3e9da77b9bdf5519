# Next-token prediction by a causal model: cross-entropy, perplexity and sample texts.
_target_: trainctl.tasks.LanguageModeling
prompts: null # texts to continue at each evaluation; null takes the start of the training data, [] none
generation: # how those samples are generated, and those of predict
  max_new_tokens: 48 # the longest text; it stops sooner at the end-of-text token
  temperature: null # 0 takes the likeliest token each time; null is 0 for responses and 0.8 for plain text
  top_p: 0.95 # above temperature 0, draw among the likeliest tokens that add up to this probability
  seed: 0 # the seed for sampling
