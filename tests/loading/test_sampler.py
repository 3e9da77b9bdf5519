"""Every sample once per epoch: from any offset, for any batch size and any number of ranks."""

from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.loading.sampler import evaluation_indices, training_indices

sizes, batches, rank_counts = st.integers(1, 200), st.integers(1, 64), st.integers(1, 9)


def order_of(size):
    return lambda epoch: np.random.default_rng(epoch).permutation(size)


def clock_at(size, batch, epoch=0, offset=0, least=1):
    clock = Clock(Duration.parse("9ep"), batch, size, least)
    clock.load_state_dict(clock.state_dict() | {"epoch": epoch, "offset": offset})
    return clock


def whole_batches(clock, ranks, one_epoch=True):
    """Each step's samples, put together from what the ranks get."""
    streams = [training_indices(clock, order_of(clock.epoch_size), rank, ranks, one_epoch) for rank in range(ranks)]
    for slots in zip(*streams, strict=True):
        lengths = [len(slot.indices) for slot in slots]
        assert lengths[0] and max(lengths) - min(lengths) <= 1
        assert [slot.start for slot in slots] == np.cumsum([0, *lengths[:-1]]).tolist()
        assert {slot.total for slot in slots} == {sum(lengths)}
        yield [index for slot in slots for index in slot.indices.tolist()]


@given(sizes, batches, rank_counts, st.integers(0, 5), st.data())
def test_the_rest_of_an_epoch_from_any_offset(size, batch, ranks, epoch, data):
    offset = data.draw(st.integers(0, size - 1))
    rest = order_of(size)(epoch)[offset:].tolist()
    found = list(whole_batches(clock_at(size, batch, epoch, offset), ranks))
    assert found == [rest[start : start + batch] for start in range(0, len(rest), batch)]


@given(sizes, st.lists(st.tuples(batches, rank_counts, st.integers(1, 8)), min_size=1, max_size=8))
def test_each_sample_comes_once_per_epoch_however_the_run_is_cut_up(size, legs):
    """Each leg is a resume with its own batch size and rank count, for some steps."""
    saved, seen = clock_at(size, 1).state_dict(), []
    for batch, ranks, steps in legs:
        clock = clock_at(size, batch)
        clock.load_state_dict(saved)
        for samples in islice(whole_batches(clock, ranks, one_epoch=False), steps):
            seen += samples
            clock.advance(len(samples))
        saved = clock.state_dict()
    assert seen == [index for epoch in range(saved["epoch"] + 1) for index in order_of(size)(epoch)][: len(seen)]
    assert len(seen) == saved["epoch"] * size + saved["offset"]


@given(sizes, batches, rank_counts)
def test_dropping_the_last_batch_drops_only_that(size, batch, ranks):
    size += batch
    found = list(whole_batches(clock_at(size, batch, least=batch), ranks))
    assert found == order_of(size)(0)[: size // batch * batch].reshape(-1, batch).tolist()


@given(sizes, batches, rank_counts)
def test_evaluation_takes_each_sample_once_and_pads_nothing(size, per_rank, ranks):
    steps = list(zip(*(evaluation_indices(size, per_rank, rank, ranks) for rank in range(ranks)), strict=True))
    assert [index for slots in steps for slot in slots for index in slot.indices] == list(range(size))
    assert all(len(slot.indices) <= per_rank for slots in steps for slot in slots)
