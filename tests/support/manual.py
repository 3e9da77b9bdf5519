"""The manual's pages, and the commands, files and links on them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATTERNS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/**/*.md",
    "examples/*/README.md",
    "trainctl/cli/**/*.md",
)
PAGES = [path.relative_to(ROOT).as_posix() for pattern in _PATTERNS for path in sorted(ROOT.glob(pattern))]
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_START = re.compile(r"(?:^|(?<=[\s(/]))trainctl +(?=[a-z-])")


@dataclass
class Command:
    arguments: list[str]  # after `trainctl`
    in_block: bool  # as against in a sentence or a table
    refused: bool = False  # the page shows its error


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return _FENCE.sub("", text(page))


def blocks(page, *languages):
    return [body for language, body in _FENCE.findall(text(page)) if language in languages]


def shell_lines(page):
    """Each with the line after it. In a block that has `$ ` prompts, the other lines are output."""
    for body in blocks(page, "", "sh", "bash", "console", "text"):
        lines = body.replace("\\\n", " ").splitlines()
        prompts = any(line.startswith("$ ") for line in lines)
        for line, following in zip(lines, [*lines[1:], ""], strict=True):
            if not line.startswith("Error: ") and (line.startswith("$ ") or not prompts):
                yield line.removeprefix("$ "), following


def commands(page):
    for line, following in shell_lines(page):
        yield from (Command(each, True, following.startswith("Error: ")) for each in in_line(line))
    for span in re.findall(r"`([^`]+)`", prose(page)):
        span = " ".join(span.replace("\\|", "|").split())
        yield from (Command(each, False) for each in in_line(re.sub(r"^'?\+recipe=", r"trainctl fit \g<0>", span)))


def in_line(line):
    """The arguments of each `trainctl` on a line of shell, also behind `srun` or inside `$(...)`."""
    line = re.sub(r"(^|\s)#.*", "", line)
    for part in (*re.findall(r"\$\(([^()]*)\)", line), re.sub(r"\$\([^()]*\)", "", line)):
        for piece in _START.split(part)[1:]:
            words = shlex.split(piece)
            ends = [index for index, word in enumerate(words) if re.match(r"[|&<>;]|2>", word)]
            yield words[: min(ends, default=len(words))]


def write_files(page, folder):
    """A block that starts with a comment naming a file is that file, or its next part."""
    for body in blocks(page, "python", "yaml"):
        if name := re.match(r"# ([\w/]+\.(?:py|yaml))\b", body):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name[1]).open("a" if name[1].endswith(".py") else "w") as file:
                file.write(body)


def links(page):
    bare = re.sub(r"`[^`]+`", "code", prose(page))
    found = re.findall(r"\]\(([^)\s]+)[^)]*\)", bare) + re.findall(r'(?:src|href)="([^"]+)"', bare)
    return [link for link in found if not re.match(r"\w+:", link)]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for heading in re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", re.sub(r"\]\([^)]*\)", "", heading).strip().lower()).replace(" ", "-")
        found.append(slug)
    return {f"{slug}-{n}" if (n := found[:index].count(slug)) else slug for index, slug in enumerate(found)}
