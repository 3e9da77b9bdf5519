"""Redraw docs/images/terminal.svg: the quickstart on a real terminal, in its eighth epoch.

python tools/picture_terminal.py
"""

import io
import os
import pty
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "terminal.svg"
COLUMNS = 92
MOMENT = re.compile(r"epoch [89] .*samples/s .*left")
# Rich's own page fetches a font from the web.
PAGE = """<svg viewBox="0 0 {width} {height}" width="{width}" xmlns="http://www.w3.org/2000/svg">
<style>.{unique_id}-matrix {{ font: {char_height}px Menlo, Consolas, "DejaVu Sans Mono", monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }} {styles}</style>
<defs>{lines}</defs>{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


def record() -> str:
    """All that `trainctl fit` sends to its terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": str(COLUMNS)}
    environment.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "trainctl", "fit"]
        process = subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=folder, env=environment)
        os.close(theirs)
        sent = b""
        with suppress(OSError):  # how Linux ends a terminal
            while chunk := os.read(ours, 65536):
                sent += chunk
        if process.wait():
            sys.exit(sent.decode())
    return sent.decode()


def screen_at(moment: re.Pattern[str], sent: str) -> list[str]:
    """The lines on the screen when its last one first matches. The bar only ever erases its own line."""
    lines = [""]
    for piece in re.split(r"(\r\n|\r?\x1b\[2K)", re.sub(r"\x1b\[\?25[hl]", "", sent)):
        if piece == "\r\n":
            lines.append("")
        else:
            lines[-1] = "" if piece.endswith("[2K") else lines[-1] + piece
        if moment.search(Text.from_ansi(lines[-1]).plain):
            return lines
    sys.exit("The run never showed that moment.")


console = Console(file=io.StringIO(), record=True, width=COLUMNS)
console.print(Text("$ trainctl fit", style="bold"))
for line in screen_at(MOMENT, record()):
    console.print(Text.from_ansi(line))
PICTURE.parent.mkdir(exist_ok=True)
PICTURE.write_text(console.export_svg(title="", code_format=PAGE, unique_id="t"), encoding="utf-8")
print(f"Wrote {PICTURE}")
