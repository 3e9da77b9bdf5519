"""A backward pass that calls the graph's nodes from Python. Torch's own engine would ask the driver for a context."""

from collections import Counter, defaultdict

import torch


@torch.no_grad()
def backward(root, gradient=None):
    """Stands in for `Tensor.backward`. Hooks on tensors are not called."""
    unvisited_parents = _count_parents(root.grad_fn)
    incoming = defaultdict(dict)
    incoming[root.grad_fn][root.output_nr] = torch.ones_like(root) if gradient is None else gradient
    ready = [root.grad_fn]
    while ready:
        node = ready.pop()
        for (child, slot), result in zip(node.next_functions, _run(node, incoming.pop(node, {})), strict=False):
            if child is None:
                continue
            if result is not None:
                _add(incoming[child], slot, result, child._input_metadata[slot])
            unvisited_parents[child] -= 1
            if not unvisited_parents[child]:
                ready.append(child)


def _count_parents(root):
    parents = Counter()
    waiting = [root]
    while waiting:
        children = [child for child, _ in waiting.pop().next_functions if child is not None]
        for child in children:
            if child not in parents:
                waiting.append(child)
            parents[child] += 1
    return parents


def _run(node, gradients):
    if hasattr(node, "variable"):
        _accumulate(node.variable, gradients.get(0))
        return ()
    call = getattr(node, "apply", node)  # a function that is written in Python has `apply`
    results = call(*(gradients.get(slot) for slot in range(len(node._input_metadata))))
    results = results if isinstance(results, tuple) else (results,)
    if not hasattr(node, "needs_input_grad"):
        return results
    # Such a function has a result for each argument, but an edge only for each tensor.
    needed = (result for result, is_needed in zip(results, node.needs_input_grad, strict=False) if is_needed)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


def _accumulate(leaf, gradient):
    """As in torch, a first gradient is taken over without a copy, and has the strides of its parameter."""
    if gradient is None:
        return
    if leaf.grad is None:
        leaf.grad = torch.empty_like(leaf)
    else:
        leaf.grad += gradient


def _add(gradients, slot, result, wanted):
    result = result.sum_to_size(wanted.shape).to(wanted.dtype)
    gradients[slot] = gradients[slot] + result if slot in gradients else result
