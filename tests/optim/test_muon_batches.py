"""What Muon does to suit a GPU: matrices in batches, and fp16's overflows without a read."""

import copy

import pytest
import torch

from trainctl.optim import Muon
from trainctl.optim.orthogonalize import batches_of, orthogonalized

AIRBENCH = [(64, 24, 3, 3), (64, 64, 3, 3), (256, 64, 3, 3), *[(256, 256, 3, 3)] * 3]


def newton_schulz(matrix, steps):
    x = matrix.double() / matrix.norm()
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


@pytest.mark.parametrize("shapes", [[(12, 4, 3, 3), (5, 2, 3, 3), (12, 3), (1, 7)], [(30, 8), (4, 8), (9, 2)]])
def test_a_padded_batch_gives_each_matrix_its_own_result(shapes):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) * 10**index for index, shape in enumerate(shapes)]
    for result, matrix in zip(orthogonalized(matrices, 5), matrices, strict=True):
        torch.testing.assert_close(result, newton_schulz(matrix.flatten(1), 5).view(matrix.shape), atol=1e-4, rtol=0)


def test_small_matrices_share_a_batch_and_large_ones_only_with_their_like():
    def grouped(shapes):
        return [sorted(batch) for batch in batches_of([torch.empty(shape, device="meta") for shape in shapes])]

    assert grouped(AIRBENCH) == [[0, 1, 2, 3, 4, 5]]
    assert grouped([(768, 768), (3072, 768), (768, 3072)] * 2) == [[1, 4], [2, 5], [0, 3]]
    assert grouped([(4096, 4096)] * 3) == [[0, 1], [2]]


@pytest.mark.parametrize(
    "options", [{}, {"companion": "sgd", "renormalize": True}, {"companion": "sgd", "momentum": 0}]
)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_with_loss_scaling_an_overflow_is_as_if_the_step_had_not_been(options, unscale_first):
    torch.manual_seed(0)
    scaled = torch.nn.Linear(6, 4)
    plain, scaler = copy.deepcopy(scaled), torch.amp.GradScaler("cpu", init_scale=1024)
    ours, reference = (Muon(model.parameters(), lr=0.1, **options) for model in (scaled, plain))
    for overflows in (True, False, True, False):
        inputs = torch.randn(8, 6)
        ours.zero_grad()
        scaler.scale(scaled(inputs).square().mean() * (torch.inf if overflows else 1)).backward()
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        if not overflows:
            reference.zero_grad()
            plain(inputs).square().mean().backward()
            reference.step()
        torch.testing.assert_close(scaled.state_dict(), plain.state_dict())
