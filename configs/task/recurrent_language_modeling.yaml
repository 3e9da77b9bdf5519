# The next token, from a recurrent model whose state carries over between steps.
_target_: trainctl.tasks.RecurrentLanguageModeling
generation: # how text is generated at each evaluation, and in predict
  max_new_tokens: 300 # how much is written
  temperature: null # 0 takes the likeliest token each time; null is 0.8
  top_p: 0.95 # above temperature 0, draw among the likeliest tokens that add up to this probability
  seed: 0 # the seed for sampling
