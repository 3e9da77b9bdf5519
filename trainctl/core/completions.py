"""Text from a language model in the middle of its run."""

from functools import partial

from trainctl.core.generative import GenerativeTask
from trainctl.core.modes import isolated_evaluation
from trainctl.core.state import State

BETWEEN_TEXTS = "\n\n-----\n\n"


def completions(state: State, prompts: list[list[int]]) -> list[str]:
    """What the task's `generate` makes of each prompt. Every rank must ask, with the same prompts."""
    task = state.task
    assert isinstance(task, GenerativeTask)
    with isolated_evaluation(task, state.device, state.autocast):
        return [state.ranks.forward(partial(task.generate, prompt)) for prompt in prompts]
