"""Sections and tables of the manual's pages."""

import re

from tests.support import manual


def section(page, anchor=""):
    """From that heading to the next of its level or above; the whole page without one."""
    text = manual.prose(page)
    if not anchor:
        return text
    headings = list(re.finditer(r"^(#+) +(.*)", text, re.MULTILINE))
    start = next(each for each in headings if re.sub(r"[^\w\- ]", "", each[2].lower()).replace(" ", "-") == anchor)
    ends = [each.start() for each in headings if each.start() > start.start() and len(each[1]) <= len(start[1])]
    return text[start.start() : min(ends, default=len(text))]


def rows(text, header=""):
    """The cells of each row, in the tables whose first heading starts with `header`."""
    for table in re.findall(r"(?:^\|.*\n?)+", text, re.MULTILINE):
        head, _, *body = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines())
        if head[0].startswith(header):
            yield from body


def spans(text):
    return re.findall(r"`([^`]+)`", text)
