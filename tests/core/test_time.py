import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainctl.core.clock import Clock, Every
from trainctl.core.duration import Duration
from trainctl.utils.errors import InputError

parse = Duration.parse


@pytest.mark.parametrize(
    ("text", "value", "unit"),
    [
        ("90ep", 90, "ep"),
        ("0.2ep", 0.2, "ep"),
        ("500BA", 500, "ba"),
        ("1e6sp", 1e6, "sp"),
        ("2e9tok", 2e9, "tok"),
        ("1_000 ba", 1000, "ba"),
        (".1dur", 0.1, "dur"),
        ("2hr", 7200, "sec"),
        ("24h", 86400, "sec"),
        ("30min", 1800, "sec"),
        ("45sec", 45, "sec"),
        ("1h30m", 5400, "sec"),
        ("1e1ep", 10, "ep"),
    ],
)
def test_durations(text, value, unit):
    assert parse(text) == Duration(value, unit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("90", "Did you mean '90ep' or '90ba'"),
        ("0.1", "Did you mean '0.1dur'"),
        ("10epochs", "Did you mean '10ep'"),
        ("500 steps", "Did you mean '500ba'"),
        ("1.5ba", "whole number"),
        ("-1ep", "not a duration"),
        ("ep", "not a duration"),
        ("1ep30min", "several units"),
        ("1e999ep", "too large"),
    ],
)
def test_bad_durations(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def run(clock, interval=None):
    """The steps at which `interval` falls due, by really counting through the run."""
    every, due = Every(interval and parse(interval), clock), []
    while not clock.finished:
        clock.advance(clock.next_batch(), tokens=7)
        due += [clock.step] * every.due()
    return due


@given(
    size=st.integers(2, 60),
    batch=st.integers(2, 70),
    least=st.sampled_from([1, 2]),
    length=st.one_of(
        st.integers(1, 40).map(lambda n: f"{n / 10}ep"),
        st.integers(1, 200).map("{}sp".format),
        st.integers(1, 9).map("{}ba".format),
    ),
)
def test_the_length_foretold_is_the_length_run(size, batch, least, length):
    clock = Clock(parse(length), batch, size, least)
    foretold, progress = clock.total_steps, [clock.progress]
    while not clock.finished:
        clock.advance(clock.next_batch())
        progress.append(clock.progress)
        assert clock.total_steps == foretold
    assert clock.step == foretold
    assert progress == sorted(set(progress))
    assert progress[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        ("1ep", [7, 14]),
        ("0.2ep", [2, 3, 5, 6, 7, 9, 10, 12, 13, 14]),
        ("5ba", [5, 10]),
        ("40sp", [4, 9, 13]),
        ("30tok", [5, 9, 13]),
        ("0.25dur", [4, 7, 11, 14]),
    ],
)
def test_intervals(interval, steps):
    assert run(Clock(parse("2ep"), 10, 65), interval) == steps


def test_a_growing_batch_keeps_epochs_and_shares_exact():
    clock, sizes = Clock(parse("3ep"), 4, 16, batch_schedule=[(parse("2ep"), 16), (parse("1ep"), 8)]), []
    while not clock.finished:
        sizes.append(clock.next_batch())
        clock.advance(sizes[-1])
        assert clock.step / clock.steps(parse("1dur")) == pytest.approx(clock.samples / 48)
    assert sizes == [4, 4, 4, 4, 8, 8, 16]
