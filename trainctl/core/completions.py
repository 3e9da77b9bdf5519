"""Text generation during a training run."""

from functools import partial

from trainctl.core.generative import GenerativeTask
from trainctl.core.modes import isolated_evaluation
from trainctl.core.state import State

BETWEEN_TEXTS = "\n\n-----\n\n"


def completions(state: State, prompts: list[list[int]]) -> list[str]:
    """Return the text that the task generates after each prompt, without affecting training.

    Every rank must call this, with the same prompts.
    """
    task = state.task
    assert isinstance(task, GenerativeTask)
    with isolated_evaluation(task, state.device, state.autocast):
        return [state.ranks.forward(partial(task.generate, prompt)) for prompt in prompts]
