"""The keys of other trainers, each with a hint at what trainctl has in its place.

Error messages are made from this table, and so are the key tables of docs/migrating.md. After a change here, run
`python -m tools.make_migration_tables`.

A row starts with their keys, separated by spaces. A value after a key is an example for the page. If trainctl has a
key of the same name, the row applies only to that value, in which `*` stands for any text. A key that has several
rows gets the first one's hint.
"""

from typing import NamedTuple


class Hint(NamedTuple):
    """What to use in place of another trainer's key."""

    example: str = ""
    """Overrides as they are typed in a shell, a command, or a name in the Python API. Empty if there is none."""
    note: str = ""
    """Markdown, without a final full stop."""


_WHOLE_STEP = "`batch_size` is the whole step over all devices, and `microbatch_size` is one pass on one device"
_ACCUMULATION = Hint("batch_size=256 microbatch_size=64", f"That is 4 passes of 64. {_WHOLE_STEP}, or `auto`")
_ALL_DEVICES = "`batch_size` is the total over all devices"
_MAX_STEPS = Hint("max_duration=500ba", "A run has one length, in one unit")
_RESUME = Hint(
    "trainctl resume RUN",
    "Or the same command with the same `output_dir`. `load_weights=PATH` starts a new run from any trainer's weights",
)
_PROFILER = Hint("'+callback=[profiler]'", "A table of time by phase, and a `torch.profiler` trace")
_RUN_NAME = Hint("name=first", "It names a folder of runs. `output_dir` names one run")
_NO_CHECKPOINTS = Hint(
    "checkpoint.interval=null", "The best and the last are always saved, since they are the run's result"
)
_KEEP = Hint("checkpoint.keep=3", "The best is kept besides these")
_REFRESH = Hint("DataModule.refresh", "The samples may change each epoch, but not their number")
_SEEKS = Hint(note="Not needed: a resume goes straight to its place in a dataset")
_LABEL_SMOOTHING = Hint(
    "'+algorithm=[label_smoothing]' algorithm.label_smoothing.smoothing=0.1",
    "For classifiers only, and not in `val/loss`",
)
_FSDP = Hint(
    "strategy=fsdp",
    "FSDP shards as ZeRO-3 does, and `hsdp` within each node. There is no tensor parallelism or offload",
)

_LIGHTNING = {
    "max_epochs=10": Hint("max_duration=10ep"),
    "max_steps=500": _MAX_STEPS,
    "max_time=00:02:00:00 Timer": Hint(
        "time_limit=2h",
        "The run saves and stops, and a resume gets as long again. To end a run and its schedules at a time, over all "
        "resumes, use `max_duration=2h`",
    ),
    "min_epochs=2": Hint("min_duration=2ep"),
    "min_steps=100": Hint("min_duration=100ba"),
    "accelerator=gpu": Hint("accelerator=cuda", "Also `cpu`, `mps` and `auto`. There is no TPU or HPU"),
    "devices=-1": Hint("devices=auto", "Also a count or a list. `auto` takes the GPUs that are free"),
    "num_nodes": Hint("num_nodes=2"),
    "strategy=ddp_find_unused_parameters_true": Hint(
        "strategy=ddp distributed.find_unused_parameters=true", "By default a trial pass decides"
    ),
    "strategy=deepspeed* strategy=fsdp_* strategy=ddp_*sharded*": _FSDP,
    "strategy=ddp_* strategy=dp strategy=horovod": Hint(
        "strategy=ddp", "Of the [strategies](distributed.md#strategies), `ddp` copies a model and `fsdp` shards it"
    ),
    "sync_batchnorm=true": Hint("distributed.sync_batchnorm=true"),
    "use_distributed_sampler": Hint(note="Not needed: every dataset is sharded, and no validation sample is repeated"),
    "precision=16-mixed precision=16 precision=fp16 precision=amp": Hint("precision=amp_fp16"),
    "precision=bf16-mixed precision=bf16": Hint("precision=amp_bf16"),
    "precision=32-true precision=32": Hint(
        "precision=fp32", "Weights always stay in 32 bits: there is no true half, double or fp8"
    ),
    "accumulate_grad_batches=4": _ACCUMULATION,
    "gradient_clip_val=1": Hint("grad_clip.threshold=1"),
    "gradient_clip_algorithm=value": Hint("grad_clip.threshold=1 grad_clip.type=value"),
    "deterministic=warn": Hint("deterministic=true", "An operation that cannot repeat is an error"),
    "benchmark=false": Hint("cudnn_benchmark=false", "On by default"),
    "val_check_interval=0.25": Hint(
        "eval_interval=0.25ep",
        "Or `eval_interval=100ba`. Lightning's whole number counts a loader's batches, so divide it by the "
        "accumulation",
    ),
    "check_val_every_n_epoch=2": Hint("eval_interval=2ep"),
    "limit_train_batches=0.1": Hint("debug.limit_train_batches=0.1", "A count is over all devices"),
    "limit_val_batches=10": Hint("debug.limit_val_batches=10"),
    "limit_test_batches=10": Hint("debug.limit_test_batches=10"),
    "limit_predict_batches": Hint(note="`trainctl predict` reads just the inputs that you name"),
    "fast_dev_run=true": Hint("debug.fast_dev_run=true", "Always one batch"),
    "overfit_batches=2": Hint("debug.overfit_batches=2", "Always a count"),
    "num_sanity_val_steps=2": Hint("debug.sanity_batches=2", "No sanity batches by default"),
    "detect_anomaly=true": Hint("debug.detect_anomaly=true"),
    "inference_mode": Hint(note="Not needed: evaluation runs under `torch.no_grad`"),
    "reload_dataloaders_every_n_epochs": _REFRESH,
    "logger": Hint("'+logger=[wandb]'", "CSV and TensorBoard are on by default; `'logger=[]'` is none"),
    "callbacks": Hint("'+callback=[speed]'"),
    "log_every_n_steps=50": Hint("log_interval=50ba"),
    "enable_progress_bar=false": Hint("display=none", "Or `display=plain`, for lines"),
    "enable_model_summary=true": Hint("'+callback=[model_summary]'", "Parameter counts are printed without it"),
    "profiler=simple": _PROFILER,
    "enable_autolog_hparams": Hint(note="Not needed: the whole config is always recorded"),
    "enable_checkpointing=false": _NO_CHECKPOINTS,
    "default_root_dir=runs/first": Hint(
        "output_dir=runs/first", "One run's own folder, not the parent of many. A URL goes in `checkpoint.dir`"
    ),
    "barebones=true": Hint("'logger=[]' display=none checkpoint.interval=null"),
    "plugins": Hint(
        note="There are none. `precision`, `strategy`, `distributed.comm_hook` and `checkpoint.dir` cover the usual "
        "ones, and torchrun and Slurm are recognised"
    ),
    "model_registry": Hint(note="No model is uploaded. `trainctl export` writes the files"),
    "ckpt_path": _RESUME,
    "seed_everything=42": Hint("seed=42", "It seeds loader workers too"),
}

_LIGHTNING_1 = {
    "gpus=2": Hint("devices=2", f"A list is `'devices=[0,1]'`, and no GPU is `accelerator=cpu`. {_ALL_DEVICES}"),
    "num_processes=2": Hint("accelerator=cpu devices=2", _ALL_DEVICES),
    "auto_select_gpus=true": Hint("devices=auto", "It takes every free GPU, not a given number of them"),
    "tpu_cores ipus": Hint(note="Only CPUs, CUDA and MPS are supported"),
    "distributed_backend=ddp accelerator=ddp* accelerator=dp": Hint(
        "strategy=ddp", "DDP also stands in for `dp` and `horovod`"
    ),
    "replace_sampler_ddp": Hint(
        note="Not needed: every dataset is sharded. For a sampler, see `loader.balance_classes`, `loader.repeats` and "
        "`DataModule.order`"
    ),
    "prepare_data_per_node": Hint(note="Not needed: `DataModule.prepare` always runs once per node"),
    "reload_dataloaders_every_epoch": _REFRESH,
    "amp_backend amp_level": Hint(note="Mixed precision is torch's own, without Apex. See the key `precision`"),
    "auto_lr_find": Hint(
        "trainctl find-lr", "It [prints a rate](optimization.md#finding-a-rate), and does not go on to train"
    ),
    "auto_scale_batch_size=power": Hint(
        "microbatch_size=auto", "It finds the pass that fits, and leaves the batch and the update alone"
    ),
    "automatic_optimization": Hint("Task.train_step", "Override it for updates of your own"),
    "truncated_bptt_steps": Hint(
        "task=recurrent_language_modeling",
        "The data comes in windows of `data.sequence_length` and the task [carries the state](extending.md#a-task), "
        "as in the `char_lstm` recipe",
    ),
    "terminate_on_nan": Hint("on_nonfinite=stop", "The default"),
    "stochastic_weight_avg=true": Hint("'+algorithm=[swa]'"),
    "track_grad_norm=2": Hint(
        "'+callback=[grad_norm]' callback.grad_norm.p=2", "`callback.grad_norm.per_layer` adds each layer's"
    ),
    "log_gpu_memory=all": Hint("'+callback=[gpu_memory]'", "What torch holds, not what `nvidia-smi` shows"),
    "weights_summary=top": Hint("'+callback=[model_summary]'"),
    "progress_bar_refresh_rate=0": Hint("display=none", "The rate is not a setting"),
    "flush_logs_every_n_steps": Hint(note="Not needed: logs are flushed before every checkpoint"),
    "checkpoint_callback=false": _NO_CHECKPOINTS,
    "weights_save_path=saves": Hint("checkpoint.dir=saves"),
    "resume_from_checkpoint": _RESUME,
    "move_metrics_to_cpu process_position enable_pl_optimizer": Hint(
        note="Not needed: no step's outputs are kept, only rank 0 draws a bar, and optimizers are not wrapped"
    ),
}

_MODEL_CHECKPOINT = {
    "monitor=val* monitor=eval* monitor=train*": Hint(
        "monitor.metric=val/loss", "That is `val_loss`. `monitor.mode` follows from the metric"
    ),
    "save_top_k=3": Hint("checkpoint.top_k=3"),
    "save_last": Hint(note="Not needed: the last is always kept"),
    "every_n_epochs=1": Hint("checkpoint.interval=1ep", "`checkpoint.keep=null` keeps them all"),
    "every_n_train_steps=500": Hint("checkpoint.interval=500ba"),
    "dirpath=saves": Hint("checkpoint.dir=saves"),
    "save_weights_only=true": Hint("checkpoint.weights_only=true"),
}

_COMPOSER = {
    "model": Hint(
        "model._target_=torchvision.models.resnet18",
        "A bare module. A `ComposerModel`'s `forward` and `loss` go in a `Task`",
    ),
    "train_dataloader eval_dataloader": Hint(
        "data=torch_dataset",
        "In Python, `train_data` and `eval_data`. Several evaluators are "
        "[named sets](validation.md#splits-of-your-own)",
    ),
    "optimizers": Hint("optimizer=decoupled_sgdw"),
    "schedulers": Hint("scheduler=cosine", "One schedule per parameter group: they are not stacked"),
    "algorithms": Hint("'+algorithm=[blurpool]'"),
    "Alibi": Hint(
        "'+algorithm=[alibi]' algorithm.alibi.train_sequence_length_scaling=0.25",
        "Sequences stay whole by default. Pretrained weights need `allow_pretrained`",
    ),
    "AugMix": Hint("'+algorithm=[augmix]'"),
    "Factorize": Hint("'+algorithm=[factorize]'", "The head and tied weights are left alone"),
    "GatedLinearUnits": Hint(
        "'+algorithm=[gated_linear_units]'",
        "The gate starts at 1, so pretrained weights are kept. The activation is the model's own",
    ),
    "GyroDropout": Hint(
        "'+algorithm=[gyro_dropout]' algorithm.gyro_dropout.p=0.5", "By default each layer keeps its own rate"
    ),
    "LowPrecisionGroupNorm": Hint("'+algorithm=[low_precision_groupnorm]' precision=amp_bf16"),
    "LowPrecisionLayerNorm": Hint("'+algorithm=[low_precision_layernorm]' precision=amp_bf16"),
    "WeightStandardization": Hint(
        "'+algorithm=[weight_standardization]'", "Pretrained weights need `allow_pretrained`"
    ),
    "callbacks": Hint("'+callback=[speed]'"),
    "loggers": Hint("'+logger=[wandb]'"),
    "max_duration eval_interval": Hint(
        "max_duration=90ep eval_interval=1ep", "A bare number or a function is no duration"
    ),
    "seed": Hint("seed=17"),
    "precision": Hint("precision=amp_bf16", "There is no fp8"),
    "t_warmup=1ep": Hint("scheduler.warmup=1ep"),
    "scale_schedule_ratio": Hint("max_duration=45ep", "Times in `dur` stretch with it, warm-ups included"),
    "step_schedulers_every_batch": Hint(
        "scheduler.interval=1ep scheduler.initial=0.01",
        "Schedules move with every step, unless `cosine`, `linear` or `polynomial` is given an interval",
    ),
    "device_train_microbatch_size=auto": Hint("microbatch_size=auto"),
    "accumulate_train_batch_on_tokens": Hint(note="Always on, where the task's loss counts tokens"),
    "train_subset_num_batches=10": Hint("debug.limit_train_batches=10"),
    "eval_subset_num_batches=10": Hint("debug.limit_val_batches=10"),
    "spin_dataloaders": _SEEKS,
    "algorithm_passes": Hint("Algorithm.rank", "Algorithms run in the order of their rank, which a subclass can set"),
    "device=gpu": Hint("accelerator=cuda", "`devices=4` starts the ranks, with no launcher"),
    "parallelism_config fsdp_config deepspeed_config": _FSDP,
    "dist_timeout=600": Hint("distributed.timeout=600sec"),
    "ddp_sync_strategy": Hint(note="Not needed: DDP all-reduces gradients once per step"),
    "precision_config": Hint(note="It is for fp8, which is not supported"),
    "deterministic_mode=true": Hint("deterministic=true"),
    "compile_config={}": Hint("compile=true", "Of `torch.compile`'s arguments, only the mode can be set"),
    "run_name=first": _RUN_NAME,
    "progress_bar=false": Hint("display=none"),
    "log_to_console=true": Hint("display=plain"),
    "console_log_interval=50ba": Hint("log_interval=50ba", "The interval is that of every logger"),
    "console_stream python_log_level log_traces": Hint(note="Messages always go to stderr and the run's `train.log`"),
    "train_dataloader_label": Hint(note="Training values are always logged as `train/NAME`"),
    "auto_log_hparams": Hint(note="Not needed: the whole config is always recorded"),
    "profiler": _PROFILER,
    "save_folder=saves": Hint("checkpoint.dir=saves", "Saving is on without it"),
    "save_interval=1ep": Hint("checkpoint.interval=1ep", "Saving is on without it"),
    "save_num_checkpoints_to_keep=3": _KEEP,
    "save_weights_only=true": Hint("checkpoint.weights_only=true"),
    "save_filename save_latest_filename save_overwrite save_ignore_keys save_metrics": Hint(
        note="Names and contents are [fixed](checkpoints.md#formats), so that every checkpoint opens. `summary.json` "
        "points to the last and the best"
    ),
    "autoresume": Hint("output_dir=runs/first", "The same command with the same `output_dir` continues the run"),
    "load_path load_object_store load_progress_bar": Hint(
        "trainctl resume RUN", "`RUN` may be a URL, with credentials from the environment"
    ),
    "load_weights_only load_strict_model_weights load_ignore_keys load_exclude_algorithms": Hint(
        "'load_weights={path:weights.pt,skip:[head]}'",
        "What is missing or unused is listed. The job's own algorithms apply, not the file's",
    ),
}

_HUGGING_FACE = {
    "model_name_or_path": Hint("model=hf_classifier model.name=bert-base-uncased", "Or `model=hf_causal_lm`"),
    "output_dir": Hint("output_dir=runs/first", "A second run in the same folder continues the first"),
    "seed tf32": Hint("seed=42 tf32=true"),
    "run_name=first": _RUN_NAME,
    "num_train_epochs=3": Hint("max_duration=3ep"),
    "max_steps=500": _MAX_STEPS,
    "per_device_train_batch_size=8 gradient_accumulation_steps=4": Hint(
        "batch_size=32 microbatch_size=8", f"That is 4 passes of 8. {_WHOLE_STEP}"
    ),
    "per_device_eval_batch_size=32": Hint("eval_batch_size=32", "Per device here too"),
    "auto_find_batch_size=true": Hint("microbatch_size=auto", "The batch keeps its size"),
    "average_tokens_across_devices": Hint(note="Always on: the loss is divided by the whole step's count"),
    "ignore_data_skip": _SEEKS,
    "optim=adamw_torch": Hint("optimizer=adamw", "Another optimizer goes by `_target_`"),
    "learning_rate=0.001": Hint("optimizer.lr=0.001"),
    "weight_decay=0.01": Hint(
        "optimizer.weight_decay=0.01", "Add `decay_norm_and_bias=false` to spare biases and norms, as Hugging Face does"
    ),
    "adam_beta1=0.9 adam_beta2=0.98": Hint("'optimizer.betas=[0.9,0.98]'"),
    "adam_epsilon=1e-06": Hint("optimizer.eps=1e-06"),
    "lr_scheduler_type=linear": Hint("scheduler=linear"),
    "warmup_steps=100": Hint("scheduler.warmup=100ba", "For no warm-up, `scheduler.warmup=0ba`"),
    "warmup_ratio=0.1": Hint("scheduler.warmup=0.1dur"),
    "max_grad_norm=1": Hint("grad_clip.threshold=1"),
    "label_smoothing_factor=0.1": _LABEL_SMOOTHING,
    "fp16=true": Hint("precision=amp_fp16"),
    "bf16=true": Hint("precision=amp_bf16"),
    "use_cpu=true": Hint("accelerator=cpu"),
    "gradient_checkpointing=true activation_checkpointing": Hint(
        "distributed.activation_checkpointing=true", "On one device too"
    ),
    "torch_compile=true": Hint("compile=true"),
    "full_determinism=true": Hint("deterministic=true"),
    "fsdp deepspeed": _FSDP,
    "ddp_find_unused_parameters=true": Hint("distributed.find_unused_parameters=true"),
    "ddp_timeout=600": Hint("distributed.timeout=600sec"),
    "dataloader_num_workers=4": Hint("loader.num_workers=4"),
    "dataloader_pin_memory=true": Hint("loader.pin_memory=true"),
    "dataloader_drop_last=true": Hint("loader.drop_last=true", "Evaluation drops no sample"),
    "eval_strategy=epoch evaluation_strategy": Hint("eval_interval=1ep", "The end is always evaluated"),
    "eval_steps=500": Hint("eval_interval=500ba"),
    "save_strategy=epoch": Hint("checkpoint.interval=1ep"),
    "save_steps=500": Hint("checkpoint.interval=500ba"),
    "save_total_limit=3": _KEEP,
    "save_only_model=true": Hint("checkpoint.weights_only=true"),
    "metric_for_best_model=eval_loss": Hint("monitor.metric=val/loss"),
    "greater_is_better=false": Hint("monitor.mode=min"),
    "load_best_model_at_end": Hint(
        note="Always on: the test split, `eval`, `predict` and `export` use the best checkpoint"
    ),
    "logging_steps=50": Hint("log_interval=50ba"),
    "disable_tqdm=true": Hint("display=plain"),
    "log_level": Hint(note="There are no log levels"),
    "report_to=wandb": Hint(
        "'+logger=[wandb]'", "Or `mlflow`. Other services need a [logger of your own](extending.md#a-logger)"
    ),
    "push_to_hub": Hint("trainctl export RUN --format hf", "It writes the folder, and uploads nothing"),
}

_SCRIPTS = {
    "config config_name experiment": Hint(
        "+recipe=quickstart",
        "A file of settings is a [recipe](configuration.md#your-own-recipes-and-options), chosen by name or by path",
    ),
    "epochs=10 num_epochs n_epochs": Hint("max_duration=10ep"),
    "time_limit=*[0-9]": Hint("time_limit=2h", "A time has units, as in `1h30min`"),
    "lr=0.001": Hint("optimizer.lr=0.001"),
    "lr_scheduler=cosine": Hint("scheduler=cosine"),
    "warmup_epochs=1": Hint("scheduler.warmup=1ep"),
    "cycle_momentum=true": Hint(
        "scheduler=one_cycle scheduler.cycle_momentum=true", "It is off by default, and on in torch's `OneCycleLR`"
    ),
    "sampler weighted_sampler balanced_sampler": Hint(
        "loader.balance_classes=true",
        "That is a `WeightedRandomSampler` by inverse class counts. For any other, override `DataModule.order`",
    ),
    "grad_accum=4": _ACCUMULATION,
    "grad_clip_norm=1": Hint("grad_clip.threshold=1"),
    "label_smoothing=0.1": _LABEL_SMOOTHING,
    "early_stopping=true": Hint("'+callback=[early_stopping]'"),
    "num_workers=4": Hint("loader.num_workers=4"),
    "pin_memory=true": Hint("loader.pin_memory=true"),
    "drop_last=true": Hint("loader.drop_last=true"),
    "num_gpus=2 nproc_per_node": Hint("devices=2", _ALL_DEVICES),
    "no_cuda=true": Hint("accelerator=cpu"),
    "amp=true": Hint("precision=amp_fp16"),
    "find_unused_parameters=true": Hint("distributed.find_unused_parameters=true"),
    "data_dir data_path data_root": Hint(
        "data=image_folder data.root=photos", "[Each kind of data](data.md) has its own key"
    ),
    "train_file": Hint("data=text_table data.train=reviews.csv"),
}

_IMAGE_SCRIPTS = {
    "opt=lamb": Hint("optimizer=lamb", "`trainctl list optimizer` shows the others"),
    "bce_loss bce_sum bce_target_thresh=0.2": Hint(
        "task.loss._target_=trainctl.tasks.BinaryCrossEntropy task.loss.target_threshold=0.2",
        "`task.loss.sum_classes=true` sums over the classes",
    ),
    "mixup=0.2 mixup_alpha cutmix=1.0 cutmix_alpha": Hint(
        "'+algorithm=[mixup_or_cutmix]' algorithm.mixup_or_cutmix.mixup_alpha=0.2",
        "Each step gets one of the two. The algorithms `mixup` and `cutmix` act in every step",
    ),
    "aa=rand-m9-mstd0.5-inc1": Hint("data.augment.policy=rand-m9-mstd0.5-inc1"),
    "auto_augment=ta_wide": Hint("data.augment.policy=trivial_augment"),
    "color_jitter=0.4": Hint("data.augment.color_jitter=0.4"),
    "random_erase=0.1 reprob": Hint("data.augment.erase=0.1", "The box gets the mean colour, not noise"),
    "aug_repeats=4 ra_sampler ra_reps": Hint("loader.repeats=4"),
    "train_crop_size=176": Hint("data=image_folder data.root=photos data.train_image_size=176"),
    "crop_pct=0.875 val_resize_size": Hint(
        "data=image_folder data.root=photos data.crop_ratio=0.875", "That is a crop of 224 from 256"
    ),
    "norm_weight_decay=0": Hint("'param_groups={norms:{weight_decay:0}}'"),
    "model_ema=true": Hint("'+algorithm=[ema]'"),
}

TABLES: dict[str, dict[str, Hint]] = {
    "lightning": _LIGHTNING,
    "lightning-1": _LIGHTNING_1,
    "model-checkpoint": _MODEL_CHECKPOINT,
    "composer": _COMPOSER,
    "hugging-face": _HUGGING_FACE,
    "scripts": _SCRIPTS | _IMAGE_SCRIPTS,
}
"""The rows, by the name that marks their place in docs/migrating.md."""
