# Train on short token sequences first, then lengthen them.
_target_: trainctl.algorithms.SeqLengthWarmup
duration: 0.3dur # the time until the full length is reached
min_seq_length: 8 # tokens at the start
max_seq_length: null # the full length, to which longer ones stay cut; null grows to the first samples' and then stops cutting
step_size: 8 # tokens added at a time
truncate: true # false folds the rest into more rows, which needs a label for each token
preserve_end_of_sequence: false # keep each row's last real token, such as [SEP], as its last
