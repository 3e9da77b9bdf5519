"""A trained model as a teacher: its logits for the student's classes, and what identifies it."""

import hashlib
import json

import torch

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.resources import LoadedRun
from trainctl.data.labelled.spellings import ClassIndex
from trainctl.runtime.channels_last import set_layout
from trainctl.utils.errors import InputError, abridge


class Teacher:
    """A frozen classifier.

    Attributes:
        location: The checkpoint that it came from.
        info: The description of the data that it was trained on.
        activation: What turns its logits into probabilities: `softmax` or `sigmoid`.
        digest: A hash of its weights, its classes and its preprocessing.
    """

    def __init__(self, run: LoadedRun) -> None:
        self._task = run.task.requires_grad_(False)
        self.location = run.location
        self.info = run.info
        self.activation = run.task.output_spec().activation
        if self.activation is None or not run.info.classes:
            raise InputError(f"The teacher must be a classifier, but its task is {type(run.task).__name__}.")
        self._classes = run.info.classes
        self.digest = _digest(run)

    def outputs_for(self, classes: list[str]) -> list[int]:
        """Return the teacher's output for each of the student's classes, matched by name."""
        index = ClassIndex(self._classes)
        outputs = [index.find(name) for name in classes]
        if unknown := [name for name, output in zip(classes, outputs, strict=True) if output is None]:
            raise InputError(
                f"The teacher lacks the student's classes {abridge(unknown)}. Classes are matched by name, and the "
                f"teacher's are {abridge(self._classes)}."
            )
        return [output for output in outputs if output is not None]

    def has_seen_validation(self, student: DataInfo) -> bool:
        """Return whether the teacher divided the student's training data in another way, as far as that is known."""
        ours = self.info
        if not student.holds_out or ours.fingerprints.get("val") == student.fingerprints.get("val"):
            return False
        if "train_contents" in student.extra:
            return any(student.extra[key] == ours.extra.get(key) for key in ("train_contents", "train_source"))
        test = student.fingerprints.get("test")  # a published set is known by its test split
        return test is not None and test in ours.fingerprints.values()

    def place(self, device: torch.device, example: Batch) -> torch.Tensor:
        """Move it to the device, in the faster channels-last layout if it can take that. Return `example`'s logits."""
        self._task.to(device)
        if device.type != "mps" and set_layout(self._task, torch.channels_last):
            try:
                return self(example)
            except RuntimeError:  # as from .view() on a feature map. Any other error comes again below
                set_layout(self._task, torch.contiguous_format)
        return self(example)

    @torch.no_grad()
    def __call__(self, inputs: Batch) -> torch.Tensor:
        """Return float32 logits of shape (batch, its own classes)."""
        with self._task.averages.discarding():
            logits = self._task((inputs, None))
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            raise InputError("The teacher must give logits of shape (batch, classes).")
        return logits.float()


def _digest(run: LoadedRun) -> str:
    digest = hashlib.sha256(json.dumps([run.info.classes, run.info.preprocessing], sort_keys=True).encode())
    for name, value in sorted(run.task.state_dict().items()):
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(value.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
