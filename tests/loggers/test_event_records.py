"""The records of an event file, against TensorBoard's own writer."""

import io
import random

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from trainctl.loggers.tensorboard.records import framed


@pytest.mark.parametrize("size", [0, 1, 57, 5000])
def test_a_record_has_the_bytes_that_tensorboard_writes(size):
    data = random.Random(size).randbytes(size)
    theirs = io.BytesIO()
    RecordWriter(theirs).write(data)
    assert framed(data) == theirs.getvalue()
