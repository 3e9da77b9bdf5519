# Many runs from one command.
sweep: # these matter to `fit -m` and `tune`
  parallel: 1 # trials at a time, each with its own GPUs or share of the cores
  fail_fast: false # stop the sweep at the first trial that fails
  paired: false # true pairs the swept values in order instead of crossing them; a list of keys pairs only those
  space: {} # what to sweep, in the shell's syntax, such as {optimizer.lr: "tag(log, interval(1e-4, 0.1))"}
  trials: null # tune: the number of trials; null is 20, or as many as start before the timeout
  timeout: null # tune: start no trial after this long, such as 2hr
  sampler: tpe # tune: tpe, which draws its first 10 trials at random | random; both follow `seed`
  prune: true # tune: stop a trial whose best score so far is worse than the other trials' median at that evaluation
