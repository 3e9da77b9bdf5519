"""Newton-Schulz iteration, on many matrices at once.

A GPU takes longer to start a kernel for a small matrix than to run it, so matrices are padded with zeros to one shape
and go through the iteration together. The padding stays zero, and changes no other entry.
"""

import math
from collections.abc import Sequence

import torch

# Keller Jordan's quintic, which brings every singular value near 1 in five steps.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MAX_PADDING = 1 << 20  # entries added to a matrix; more would cost more than kernels of its own
_MAX_ENTRIES = 1 << 25  # in a batch, which bounds the memory


def matrix_shape(weight: torch.Tensor) -> tuple[int, int]:
    """Return a weight's (rows, columns). A filter counts as a matrix with a row for each output channel."""
    return len(weight), math.prod(weight.shape[1:])


def batches_of(weights: Sequence[torch.Tensor]) -> list[list[int]]:
    """Group the weights' indices, each group's largest first. On the CPU a call costs little, so each is alone."""
    shapes = [matrix_shape(weight) for weight in weights]
    batches: list[list[int]] = []
    for index in sorted(range(len(weights)), key=lambda index: -math.prod(shapes[index])):
        open_batches = [] if weights[index].is_cpu else batches
        fitting = (batch for batch in open_batches if _fits(shapes[index], shapes[batch[0]], len(batch)))
        if batch := next(fitting, None):
            batch.append(index)
        else:
            batches.append([index])
    return batches


def orthogonalized(matrices: Sequence[torch.Tensor], steps: int) -> list[torch.Tensor]:
    """Return each matrix or filter with its singular values near 1. The first must be as large as any, both ways."""
    rows, columns = matrix_shape(matrices[0])
    padded = matrices[0].new_zeros((len(matrices), rows, columns), dtype=torch.float32)
    for view, matrix in zip(_unpadded_views(padded, matrices), matrices, strict=True):
        view.copy_(matrix)
    wide = padded.mT if rows > columns else padded
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    # bf16 is precise enough, but faster than fp32 only where the hardware has it.
    if wide.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        wide = wide.bfloat16()
    a, b, c = _COEFFICIENTS
    for _ in range(steps):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        wide = torch.baddbmm(wide, polynomial, wide, beta=a)
    return _unpadded_views(wide.mT if rows > columns else wide, matrices)


def _fits(shape: tuple[int, int], largest: tuple[int, int], members: int) -> bool:
    """Return whether a matrix of `shape` may join a batch of `members` matrices that are padded to `largest`."""
    inside = shape[0] <= largest[0] and shape[1] <= largest[1]
    padding = math.prod(largest) - math.prod(shape)
    return inside and padding <= _MAX_PADDING and (members + 1) * math.prod(largest) <= _MAX_ENTRIES


def _unpadded_views(padded: torch.Tensor, matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return views of the batch with the shapes of the matrices, without their padding."""
    views = []
    for padded_matrix, matrix in zip(padded, matrices, strict=True):
        rows, columns = matrix_shape(matrix)
        views.append(padded_matrix[:rows, :columns].unflatten(1, matrix.shape[1:]))
    return views
