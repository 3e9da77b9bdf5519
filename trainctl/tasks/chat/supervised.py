"""Supervised fine-tuning on dialogues."""

import torch

from trainctl.core.batch import Batch
from trainctl.core.task import Loss
from trainctl.tasks.chat.base import ChatTask


class Chat(ChatTask):
    """Next-token prediction of the assistant's turns, with their end tokens. The arguments are those of `ChatTask`."""

    takes_preferences = False
    loss_decomposes = True

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        """Return the summed cross-entropy and the number of targets, from their log-probabilities."""
        return Loss(-outputs.sum(), len(outputs))
