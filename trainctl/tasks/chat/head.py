"""The log-probabilities of targets, from hidden states, without ever holding all the logits."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_CPU_CHUNK = 2**24  # logits at a time
_GPU_CHUNK = 2**27


def target_log_probs(head: nn.Module, hidden: torch.Tensor, targets: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Return the log-probability of each target, in fp32 and of shape (targets,).

    Args:
        head: Maps hidden states to logits.
        hidden: The state that predicts each target, of shape (targets, size).
        targets: Token ids, of shape (targets,).
        vocab_size: About how many logits the head gives, which decides how many targets are taken at a time.
    """
    most_rows = max(64, (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // vocab_size)
    count = -(-len(targets) // most_rows)
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([log_probs(head(states), ids) for states, ids in chunks])
    if type(head) is nn.Linear and not any(parameter.requires_grad for parameter in head.parameters()):
        return torch.cat([_FrozenHead.apply(states, ids, head) for states, ids in chunks])

    def compute(states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return log_probs(head(states), ids)

    if count == 1:
        return compute(hidden, targets)
    return torch.cat([checkpoint(compute, states, ids, use_reentrant=False) for states, ids in chunks])


def log_probs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the log-probability of each target, in fp32, from logits of shape (targets, vocabulary)."""
    return logits.log_softmax(1, dtype=torch.float32).gather(1, targets[:, None])[:, 0]


class _FrozenHead(torch.autograd.Function):
    """Takes each target's gradient while its logits are at hand, so that they need not be kept or computed again."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, targets: torch.Tensor, head: nn.Linear) -> torch.Tensor:
        logits = (head.weight @ hidden.T).T.float()  # with few targets, a CPU is much faster in this order
        if head.bias is not None:
            logits += head.bias
        logits -= logits.amax(1, keepdim=True)
        of_targets = logits.gather(1, targets[:, None])
        weights = logits.exp_()
        totals = weights.sum(1, keepdim=True)
        # The target's own weight is taken out here, where it is exact, and not after a product in 16 bits.
        weights.scatter_add_(1, targets[:, None], -totals)
        weights /= -totals
        ctx.save_for_backward(weights @ head.weight.to(weights.dtype))
        ctx.dtype = hidden.dtype
        return (of_targets - totals.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (of_hidden,) = ctx.saved_tensors
        return (of_hidden * gradient[:, None]).to(ctx.dtype), None, None
