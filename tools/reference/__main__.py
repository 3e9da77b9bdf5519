"""Rewrite the generated pages under docs/reference/.

python -m tools.reference
"""

from tools.reference import pages

if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
