# Every job starts from this file. Unchanged, it is the quickstart.
defaults:
  - _self_
  - finetuning
  - sweep
  - task: classification
  - model: small_cnn
  - data: fashion_sample
  - optimizer: adamw
  - scheduler: cosine
  - algorithm: []
  - callback: []
  - logger: [csv, tensorboard]

name: null # names the folder under runs/; null takes the recipe's name
tags: [] # labels by which `trainctl runs` and the loggers find the run, such as [baseline,small]
note: null # any text about the run, for `trainctl runs` and the loggers
seed: 0 # decides the starting weights, the order of the data and every random draw
output_dir: null # null makes a new folder under runs/NAME/; a folder that holds this run continues it
project_dir: null # where the job's own code lives; null is the working directory

# A duration has a unit: ep, ba (optimizer steps), sp (samples), tok, dur (share of the run), hr, min, sec.
max_duration: 10ep # the length of the run
min_duration: null # early stopping waits for this
time_limit: null # such as 2h: save and stop, resumably, once this command has run so long; schedules ignore it
batch_size: 64 # samples per optimizer step, over all devices
batch_schedule: null # later batch sizes by when they begin, such as {2ep: 128, 6ep: 256}
microbatch_size: null # samples per forward pass on one device: a number, null for all, auto to halve when out of memory
eval_interval: 1ep # the end is always evaluated; null evaluates only there
eval_batch_size: null # samples per forward pass on one device in evaluation; null follows training
log_interval: 20ba # a logged value is the mean since the row before
on_nonfinite: stop # after a NaN or infinite loss or gradient: stop | skip the step, up to 50 in a row
display: auto # auto (a bar on a terminal) | plain (lines) | none

monitor: # what "best" means, for checkpoints, early stopping and sweeps
  metric: null # such as val/loss; null lets the task choose
  mode: null # min | max; null follows from the metric

accelerator: auto # auto | cpu | cuda | mps; auto takes the first of cuda, mps and cpu that is there
devices: 1 # per node: a count, a list of GPU indices, or auto for every free GPU
num_nodes: 1 # machines; each runs the same command
strategy: auto # auto (ddp) | ddp | fsdp, which shards the model | hsdp, which shards it within each node
max_restarts: 0 # how often a crashed run is restarted from its last checkpoint
precision: auto # fp32 | amp_bf16 | amp_fp16 | auto: 16-bit on CUDA, else fp32 | amp_auto: also on a CPU with AVX-512 BF16
compile: false # torch.compile the training passes: true, or one of its modes
deterministic: false # only kernels that repeat exactly on a GPU, at some cost in speed
channels_last: auto # the faster layout for convolutions; auto skips it on MPS, under FSDP, and if the model cannot take it
cudnn_benchmark: true # let cuDNN time its kernels and pick the fastest
tf32: true # let recent GPUs multiply fp32 matrices with a 10-bit mantissa

grad_clip: # once per step, on the whole unscaled gradient
  type: norm # norm | value | adaptive
  threshold: null # the value to clip to; null turns clipping off

checkpoint: # the end, every new best and a stop signal are always saved
  interval: 5min # between the other saves; null for none
  keep: 2 # the newest this many are kept; null keeps all
  top_k: 1 # the best this many are kept too; a tie goes to the earlier step
  dir: null # a folder or an fsspec URL such as s3://bucket/run; null is checkpoints/ in the run's folder
  weights_only: false # smaller saves, from which training cannot resume
  retries: 5 # after a failed write, waiting 0.5 s and then twice as long each time

loader:
  num_workers: auto # processes that read samples; auto is all cores but one, or a quarter when training on the CPU, up to 8
  pin_memory: auto # faster copies to a CUDA device; auto pins only with CUDA
  drop_last: auto # drop an epoch's short last batch; auto drops only a lone sample, and only with BatchNorm
  shuffle: true # a new order of the training samples each epoch
  balance_classes: false # give every class an equal share of each epoch, by repeating the samples of rare ones
  repeats: 1 # copies of each sample in a batch, each augmented anew; an epoch keeps its length and sees fewer samples

distributed: # for many devices; wrap and activation_checkpointing also work on one
  sync_batchnorm: false # take BatchNorm statistics over all ranks
  find_unused_parameters: auto # for a model that leaves some parameters out of some steps (DDP)
  comm_hook: null # a DDP communication hook by _target_
  wrap: auto # class names of the blocks that FSDP shards one by one; auto finds the repeated ones
  activation_checkpointing: false # recompute those blocks in the backward pass, to save memory
  deferred_init: true # a sharded model's weights are made block by block, so that no rank holds them all
  timeout: 30min # how long a rank waits for the others

debug:
  fast_dev_run: false # one batch each of training, validation and test
  limit_train_batches: null # batches per epoch: a count, or a fraction such as 0.1, so 1 is one batch and 1.0 is all
  limit_val_batches: null # a count or a fraction, spread over the split; 0 turns validation off
  limit_test_batches: null # the same for the test split
  overfit_batches: null # train and validate on the same first few batches
  sanity_batches: 0 # validation batches to try before training; they are not logged
  detect_anomaly: false # have autograd name the operation that made a NaN
