import os
import sys

import pytest
import torch

from trainctl.storage import tensors
from trainctl.storage.snapshots import Snapshots


def state():
    big = torch.rand(3, 8, 256, 256).to(memory_format=torch.channels_last)
    return {"big": big, "twin": big * 2, "half": big.bfloat16(), "count": torch.tensor(3), "none": torch.ones(0, 2)}


def save(snapshots, found):
    snapshots.begin()
    copies = {name: snapshots.take(tensor) for name, tensor in found.items()}
    snapshots.end()
    return copies


def test_copies_are_apart_from_training_and_use_the_same_memory_again(tmp_path):
    snapshots, found = Snapshots(), state()
    snapshots.reserve((tensor.shape, tensor.dtype) for tensor in found.values())
    first = save(snapshots, found)
    found["big"] += 1
    assert torch.equal(first["big"] + 1, found["big"])

    found |= {"count": torch.tensor(0.5), "none": torch.ones(4, 2)}
    second = save(snapshots, found)
    assert {second[name].data_ptr() for name in ("big", "twin")} == {first[name].data_ptr() for name in ("big", "twin")}
    tensors.write(second, tmp_path / "file")
    torch.testing.assert_close(tensors.read([tmp_path / "file"]), found, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_hold_on_to_a_large_copy():
    copy = save(Snapshots(), {"big": torch.ones(1 << 20)})["big"].numpy()
    if not (child := os.fork()):
        os._exit(int(copy.any()))
    assert os.waitpid(child, 0)[1] == 0
    assert copy.all()
