"""What has been released keeps working, and nothing becomes public by accident."""

import trainctl
from tests.surface import LIST, surface, taught_names


def test_the_public_names_are_the_listed_ones():
    listed, found = set(LIST.read_text().splitlines()), set(surface())
    gone, new = ("\n".join(sorted(names)) for names in (listed - found, found - listed))
    assert not gone, f"Users' commands, code and stored runs rely on these, so they must stay:\n{gone}"
    assert not new, f"These are new. If they are meant to be kept for good, run `python -m tests.surface`:\n{new}"


def test_the_manual_teaches_every_name_that_the_package_exports():
    assert set(trainctl.__all__) <= taught_names()
