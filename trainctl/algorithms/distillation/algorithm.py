"""Knowledge distillation (arXiv 1503.02531)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F

from trainctl.algorithms.batches import require_plain_step, trial
from trainctl.algorithms.distillation.inputs import find_translator
from trainctl.algorithms.distillation.teacher import Teacher
from trainctl.core.batch import Batch, WithTargets, length, microbatch_ranges, rows
from trainctl.core.draws import Draws, generators_kept
from trainctl.core.hooks import Algorithm
from trainctl.core.resources import Resources
from trainctl.core.schema import Range
from trainctl.core.state import State
from trainctl.core.task import Loss
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class Distillation(Algorithm):
    """Trains a classifier on the softened predictions of a trained one, the teacher, besides its labels.

    The loss is `(1 - weight) * task's loss + weight * temperature**2 * KL(teacher || student)`, with the logits of both
    divided by the temperature. A multi-label task takes the mean of each label's divergence, and class weights apply to
    both terms. The terms are logged as `train/label_loss` and `train/teacher_loss`. Paper: arXiv 1503.02531.

    Classes are matched by name, and the teacher may have more than the student. It runs once per step in evaluation
    mode, and each rank holds all of it. Its input depends on the data:

    - Images: the student's image after augmentation and mixing, in the teacher's size, channels and normalisation.
    - Texts and table rows: the same sample through the teacher's own tokenizer or columns. If those differ from the
      student's, `selective_backprop` is refused.
    - Anything else: the student's input, so both must preprocess alike.

    The student's checkpoints hold nothing of the teacher. Only a resume opens the teacher again, and refuses one that
    has changed. A run with `trust_teacher` needs `--trust` to resume.

    Args:
        teacher: A run, whose best checkpoint is taken, or one checkpoint.
        temperature: Higher values give the less likely classes more of a say.
        weight: The teacher's share of the loss.
        trust_teacher: Whether the teacher's config may name any code, as with `--trust`.
    """

    rank = 1000  # last, so that the teacher sees what the student does, and no other algorithm meets its targets
    needs_decomposing_loss = True

    def __init__(
        self,
        *,
        teacher: Path | str,
        temperature: Annotated[float, Range(0, above=True)] = 2.0,
        weight: Annotated[float, Range(0, 1, above=True)] = 0.9,
        trust_teacher: bool = False,
    ) -> None:
        self.teacher = teacher if "://" in str(teacher) else Path(teacher)
        self.temperature = temperature
        self.weight = weight
        self.trust_teacher = trust_teacher

    def connect(self, resources: Resources) -> None:
        """Open the teacher, and check it against the data."""
        self._resources = resources
        student = resources.data.info
        with _naming_the_key():
            self._teacher = Teacher(resources.load_run(self.teacher, self.trust_teacher))
            self._teacher.outputs_for(student.classes or [])
            find_translator(self._teacher.info, resources, torch.device("cpu"))
        log.info(f"The teacher is {self._teacher.location}")
        if self._teacher.has_seen_validation(student):
            log.warning(
                "The teacher was trained on samples that this job holds out, which inflates the student's validation "
                "score. Give both the same data.val_fraction, data.split_seed and data.fold."
            )

    def start(self, state: State) -> None:
        require_plain_step(state, "distillation")
        self._task = state.task
        self._require_same_kind(state)
        if len(set(state.ranks.gather(self._teacher.digest))) > 1:
            raise InputError("The ranks have opened different teachers. Name one checkpoint, not a run that goes on.")
        with _naming_the_key(), generators_kept(state.device):
            self._outputs = torch.tensor(self._teacher.outputs_for(state.info.classes or [])).to(state.device)
            self._translate = find_translator(self._teacher.info, self._resources, state.device)
            example = self._translate(state.example[0], np.arange(state.example_size))
            with trial("The teacher cannot take the student's samples"), state.autocast():
                self._teacher.place(state.device, example)

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Add the teacher's logits to the batch, so that they are computed once and split along with it."""
        inputs = batch[0]
        size = length(inputs)
        indices = draws.indices
        if indices is None or len(indices) != size:  # a stream, or the stand-in of a rank that has no samples
            indices = np.zeros(size, dtype=np.int64)
        logits = []
        for start, stop in microbatch_ranges(size, state.microbatch_size or size):
            translated = self._translate(rows(inputs, start, stop), indices[start:stop])
            with state.autocast():
                logits.append(self._teacher(translated))
        return WithTargets(batch, torch.cat(logits).index_select(1, self._outputs))

    def loss(self, compute: Callable[[Any, Batch], Loss], outputs: Any, batch: Batch) -> Loss:
        if not isinstance(batch, WithTargets):  # the engine is testing the task's own loss
            return compute(outputs, batch)
        own = compute(outputs, batch.batch)
        divergences = self.temperature**2 * self._divergences(outputs.float(), batch.targets)
        self._task.log("label_loss", own.sum.detach(), own.count)
        self._task.log("teacher_loss", divergences.detach().sum(), len(outputs))
        weights = self._task.sample_weights(batch.batch)  # which `own.count` is the sum of
        divergence = (divergences if weights is None else divergences * weights).sum()
        return Loss((1 - self.weight) * own.sum + self.weight * divergence, own.count)

    def state_dict(self) -> dict[str, Any]:
        return {"digest": self._teacher.digest, "location": self._teacher.location}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["digest"] != self._teacher.digest:
            raise InputError(
                f"The teacher has changed, so the run cannot go on. It was {saved['location']}, and "
                f"{self._teacher.location} now has other weights, classes or preprocessing.\nName the old checkpoint "
                "with algorithm.distillation.teacher=..., or start a new run from these weights with load_weights=RUN."
            )

    def _divergences(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """Return each sample's KL divergence of the softened predictions."""
        classes = teacher.shape[1]
        student = student / self.temperature
        teacher = teacher / self.temperature
        if self._teacher.activation == "softmax":
            # A student's outputs beyond its classes have a target of 0, which adds nothing to the sum.
            return F.kl_div(student.log_softmax(1)[:, :classes], teacher.softmax(1), reduction="none").sum(1)
        yes = F.kl_div(F.logsigmoid(student), teacher.sigmoid(), reduction="none")
        no = F.kl_div(F.logsigmoid(-student), (-teacher).sigmoid(), reduction="none")
        return (yes + no).mean(1)  # the task's own loss is a mean over the labels too

    def _require_same_kind(self, state: State) -> None:
        """Refuse a student that is no classifier, or not of the teacher's kind."""
        activation = state.task.output_spec().activation
        outputs = state.try_forward(state.example) if activation else None
        is_flat = isinstance(outputs, torch.Tensor) and outputs.ndim == 2
        if not is_flat or not isinstance(state.example, tuple | list):
            raise InputError(
                "distillation needs a classifier with logits of shape (batch, classes), which this job's "
                f"{type(state.task).__name__} is not."
            )
        if activation != self._teacher.activation:
            kinds = {"softmax": "one class", "sigmoid": "any number of classes"}
            raise InputError(
                f"The teacher gives a sample {kinds[str(self._teacher.activation)]}, but the student "
                f"{kinds[str(activation)]}. Give both the same task."
            )


@contextmanager
def _naming_the_key() -> Iterator[None]:
    """Say that an error is about the teacher, and how a teacher is trusted."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("add --trust", "set algorithm.distillation.trust_teacher=true")
        raise InputError(f"'algorithm.distillation.teacher': {message}") from None
