# Direct preference optimisation, against the model that the run starts from.
_target_: trainctl.tasks.DPO
beta: 0.1 # higher keeps the model closer to the one that it starts from
loss: sigmoid # sigmoid | hinge | ipo
label_smoothing: 0.0 # the share of the preferences that are taken to be wrong
prompts: null # what to ask at each evaluation; null takes the first training prompt, [] nothing
exact_match_after: null # such as '####': also generate the replies, and score the answers after this text
generation: # how those replies are generated, and those of predict
  max_new_tokens: 256 # the longest reply; it stops sooner at the end of its turn
  temperature: null # 0 takes the likeliest token each time; null is 0
  top_p: 0.95 # above temperature 0, draw among the likeliest tokens that add up to this probability
  seed: 0 # the seed for sampling
