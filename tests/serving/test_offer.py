"""The lines that close a run mention `serve` where it would open a page."""

import pytest

from tests.serving import jobs
from tests.support.commands import cli, job


@pytest.mark.parametrize(("make", "offered"), [(jobs.images, True), (jobs.characters, True), (job, False)])
def test_serve_is_offered_only_for_a_run_that_has_a_page(make, offered):
    assert ("trainctl serve run\n" in cli("fit", *make(), "output_dir=run").out) == offered
