"""Preparing a job: putting it on its device and trying it on two samples, ready to train or evaluate."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch, columns, to_device
from trainctl.core.clock import Clock
from trainctl.core.draws import address, generators_kept, seed_cpu
from trainctl.core.modes import held_in_evaluation_mode, isolated_evaluation
from trainctl.core.ranking import Ranking
from trainctl.core.state import State
from trainctl.distributed.blocks import checkpoint_activations
from trainctl.distributed.deferred import guarded, materialize_all
from trainctl.distributed.strategy import Strategy
from trainctl.engine.device_batch import has_stacked_batches
from trainctl.engine.job import Job
from trainctl.engine.microbatch import batchnorms
from trainctl.engine.weights import apply_model_surgery, initialise
from trainctl.loading.loaders import DataLoaders
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime.channels_last import set_layout, trips_cpu_kernel
from trainctl.runtime.device import seed_device, tuned
from trainctl.runtime.hugging_face import masks_left_unread, use_torch_kernels
from trainctl.runtime.precision import Precision
from trainctl.runtime.recurrent import recurrent_layers_adapted
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.tree import tensors_in

_SHAPE_PROBES = 16


@dataclass
class PreparedJob:
    """A job with what `prepare_job` has built for it."""

    job: Job
    state: State
    loaders: DataLoaders
    strategy: Strategy
    precision: Precision
    split: str
    """The split that trial passes take their samples from."""
    dummy_batch: LocalBatch
    """A sample as loaded, for a rank that has to make a pass and has none of its own."""
    held_in_eval: list[nn.Module]
    """The modules that stay in evaluation mode while the rest trains."""

    def prepare_for_evaluation(self, batch: Batch, start: int = 0, stop: int = 0) -> Batch:
        """Move a batch to the device and transform it, without augmentation. Its place in the step does not matter."""
        return self.job.data.transform(to_device(batch, self.state.device), None)

    def samples_have_one_shape(self) -> bool:
        """Return whether samples from all over the data have the same shapes, so that batches need no padding."""
        if not self.state.stacked_batches:
            return False
        shapes = {
            tuple(tensor.shape[1:] for tensor in tensors_in(self.prepare_for_evaluation(local_batch.batch)))
            for local_batch in self.loaders.mixed_batches(self.split, 1, _SHAPE_PROBES)
        }
        return len(shapes) == 1

    def reseed(self, *place: object) -> None:
        """Seed the global RNGs from `place` and the rank, so that dropout and the like have no state to save."""
        seed = address(self.state.settings.seed, *place, self.strategy.rank)
        seed_cpu(seed)
        seed_device(self.state.device, seed)


@contextmanager
def prepare_job(job: Job, strategy: Strategy, split: str = "train", fresh: bool = True) -> Iterator[PreparedJob]:
    """Apply model surgery, set starting weights, move or shard the model, and run a trial forward pass.

    Process-wide settings are restored, and loader workers ended, on exit.

    Args:
        job: What to prepare.
        strategy: The device and the ranks.
        split: Where the trial's samples come from. Any but `train` prepares the job for evaluation only.
        fresh: Whether to set starting weights. False if a checkpoint will supply them.
    """
    settings = job.settings
    task = job.task
    device = strategy.device
    with tuned(settings, device), closing(DataLoaders(job.data, settings, strategy)) as loaders, ExitStack() as adapted:
        use_torch_kernels(task)
        adapted.enter_context(masks_left_unread())
        precision = Precision(settings.precision, device)
        held = held_in_evaluation_mode(task, task.model)
        with guarded():
            apply_model_surgery(task.model, job.algorithms, settings.seed)
            if fresh and split == "train":
                initialise(task.model, job.algorithms, settings.seed, partial(_samples, job, loaders))
            if fresh and job.load_weights:
                job.load_weights(task.model, job.data.info)
        _refuse_unshardable(job, strategy)
        if settings.distributed.activation_checkpointing and split == "train":
            checkpoint_activations(task.model, settings.distributed.wrap)
        strategy.place(task, precision.dtype)
        materialize_all()
        if device.type == "cuda":
            adapted.enter_context(recurrent_layers_adapted(task, unstack=not strategy.sharded))

        if split == "train" and not job.data.evaluates_train:
            _refuse_balancing_twice(job)
            clock = loaders.clock(has_batchnorm=bool(batchnorms(task)))
        else:
            clock = Clock(settings.max_duration, settings.batch_size)
        dummy_batch = loaders.example(split, 1) if strategy.size > 1 else None
        first_batch = loaders.example(split)
        with generators_kept(device):
            stacked = has_stacked_batches(job.data, first_batch, device)
        example = job.data.transform(to_device(first_batch.batch, device), None)
        ranking = Ranking(None)
        state = State(
            settings, task, job.data.info, clock, strategy, device, precision.name, precision.autocast, example, ranking
        )
        if isinstance(settings.microbatch_size, int):
            state.microbatch_size = settings.microbatch_size
        elif settings.microbatch_size == "auto":
            first_size = job.data.first_microbatch_size(device)
            largest = max([settings.batch_size, settings.eval_batch_size or 0, *dict(settings.batch_sizes()).values()])
            state.microbatch_size = first_size if first_size and first_size < largest else None
        state.stacked_batches = stacked
        state.example_size = first_batch.total
        prepared = PreparedJob(job, state, loaders, strategy, precision, split, dummy_batch or first_batch, held)

        task.check_data(state.info)
        outputs = _trial_pass(prepared)
        strategy.inspect(outputs, any(algorithm.partial_gradients for algorithm in job.algorithms.values()))
        modules_before_setup = set(task.modules())
        task.setup(state.info, outputs)
        held += [module for module in task.modules() if module not in modules_before_setup and not module.training]
        _try_loss(prepared, outputs)
        del outputs
        with isolated_evaluation(task, device):
            task.check_model(example, lambda batch: strategy.forward(partial(task, batch)))
        yield prepared


def _samples(job: Job, loaders: DataLoaders, count: int) -> Iterator[Batch]:
    return (job.data.transform(batch, None) for batch in loaders.sample(count))


def _trial_pass(prepared: PreparedJob) -> Any:
    """Run a forward pass on the example batch, and return its outputs with their graph.

    This gives lazy layers their shapes, and shows whether the model can take the channels-last layout.
    """
    state = prepared.state
    channels_last = prepared.state.settings.channels_last

    def forward() -> Any:
        seed_cpu(address(state.settings.seed, "trial"))
        state.task.eval()
        with state.autocast():
            outputs = prepared.strategy.forward(lambda: state.task(state.example))
        state.task.averages.discard()
        return outputs

    # fp32 convolutions on MPS gain nothing from it, and FSDP cannot shard it.
    is_suitable = state.device.type != "mps" and not prepared.strategy.sharded and not trips_cpu_kernel(state.model)
    use_channels_last = channels_last is True or (channels_last == "auto" and is_suitable)
    if not (use_channels_last and set_layout(state.model, torch.channels_last)):
        return forward()
    try:
        return forward()
    except RuntimeError as error:
        if not _leave_channels_last(state, error):
            raise
    return forward()


def _try_loss(prepared: PreparedJob, outputs: Any) -> None:
    """Leave the channels-last layout if the loss fails on it, as `.view()` does. Other errors are left for training."""
    state = prepared.state
    if any(getattr(column, "ndim", 0) == 4 and not column.is_contiguous() for column in columns(outputs)):
        try:
            with torch.no_grad(), state.autocast():
                state.task.loss(outputs, state.example)
        except RuntimeError as error:
            _leave_channels_last(state, error)
        state.task.averages.discard()


def _leave_channels_last(state: State, error: RuntimeError) -> bool:
    """Return to the contiguous layout if channels-last caused `error`, and say whether it did."""
    if "view size is not compatible" not in str(error) and "contiguous" not in str(error):
        return False
    if state.settings.channels_last is True:
        raise InputError(f"'channels_last' is true, but the job cannot take that layout: {error}") from None
    log.info("The job calls .view() on a feature map, so it runs without the faster channels-last layout.")
    return set_layout(state.model, torch.contiguous_format)


def _refuse_balancing_twice(job: Job) -> None:
    if job.settings.loader.balance_classes and job.task.balances_classes:
        raise InputError(
            "'loader.balance_classes' and task.class_weights=balanced each make up for rare classes in full, so "
            "together they would favour them. Keep one of them."
        )


def _refuse_unshardable(job: Job, strategy: Strategy) -> None:
    for name, algorithm in job.algorithms.items():
        if strategy.sharded and not algorithm.shardable:
            raise InputError(
                f"'{name}' does not work with strategy={strategy.name}. Use strategy=ddp, or leave it out."
            )
