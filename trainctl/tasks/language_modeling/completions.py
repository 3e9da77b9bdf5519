"""Text from a language model in the middle of its run."""

from functools import partial
from typing import Any

import torch

from trainctl.core.modes import evaluation_mode
from trainctl.core.state import State

BETWEEN_TEXTS = "\n\n-----\n\n"


def completions(state: State, prompts: list[list[int]]) -> list[str]:
    """What the task's `generate` makes of each prompt. Every rank must ask, with the same prompts."""
    task: Any = state.task
    with evaluation_mode(task), torch.no_grad(), state.autocast():
        return [state.ranks.forward(partial(task.generate, prompt)) for prompt in prompts]
