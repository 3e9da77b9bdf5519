"""The algorithms that the manual has its reader write."""

import pytest

from tests.support import manual, runs
from tests.support.commands import SGD, cli, job

PAGE = "docs/guides/custom-algorithms.md"


@pytest.fixture
def fit(project):
    manual.write_files(PAGE, project)

    def run(word, *more):
        (typed,) = [each.arguments for each in manual.commands(PAGE) if word in str(each.arguments)]
        cli(*typed, *job(), *SGD, *more)

    return run


def test_the_loss_term_is_logged_and_does_not_depend_on_microbatches(fit):
    fit("ZLoss", "output_dir=whole")
    fit("ZLoss", "microbatch_size=3", "output_dir=split")
    for name in ("train/z_loss", "train/loss"):
        assert runs.column("split", name) == pytest.approx(runs.column("whole", name), rel=1e-5)


def test_lookahead_acts_and_resumes(fit):
    fit("Lookahead", "algorithm.look.interval=2ba", "checkpoint.interval=3ba", "output_dir=whole")
    cli("resume", "whole/checkpoints/step-000003", "output_dir=resumed")
    cli("fit", *job(), *SGD, "output_dir=plain")
    assert all(runs.tensors("resumed")[name].equal(value) for name, value in runs.tensors("whole").items())
    assert runs.column("plain", "train/loss") != runs.column("whole", "train/loss")
