# Stop when the validation accuracy is high enough; see my_callback.py.
_target_: my_callback.GoodEnough
accuracy: 0.99 # the goal
times: 2 # evaluations that must reach it
