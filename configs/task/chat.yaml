# Supervised fine-tuning of a chat model: cross-entropy on the assistant's turns.
_target_: trainctl.tasks.Chat
prompts: null # what to ask at each evaluation; null takes the first training prompt, [] nothing
exact_match_after: null # such as '####': also generate the replies, and score the answers after this text
generation: # how those replies are generated, and those of predict
  max_new_tokens: 256 # the longest reply; it stops sooner at the end of its turn
  temperature: null # 0 takes the likeliest token each time; null is 0
  top_p: 0.95 # above temperature 0, draw among the likeliest tokens that add up to this probability
  seed: 0 # the seed for sampling
