"""Reading docstrings in Google's style."""

import inspect
import re
from dataclasses import dataclass

_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?:    .*)?(?:\n|$))+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\*{0,2}\w+): (.*(?:\n        .*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Docstring:
    """A parsed docstring.

    Attributes:
        paragraphs: The text outside the sections. The first is the summary.
        sections: The indented body of each section, by its heading, such as `Args`.
    """

    paragraphs: list[str]
    sections: dict[str, str]

    @classmethod
    def parse(cls, text: str | None) -> "Docstring":
        cleaned = inspect.cleandoc(text or "")
        description = _SECTION.sub("", cleaned).strip()
        return cls(description.split("\n\n") if description else [], dict(_SECTION.findall(cleaned)))

    def entries(self, section: str) -> dict[str, str]:
        """Return a section's `name: text` entries, each as one line."""
        return {name: " ".join(text.split()) for name, text in _ENTRY.findall(self.sections.get(section, ""))}
