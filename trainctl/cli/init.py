"""The `trainctl init` command."""

import shlex
from pathlib import Path

from trainctl.cli.arguments import Parser
from trainctl.core.schema import absolute
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_STARTER = Path(__file__).with_name("starter")
_COMMANDS = ("trainctl fit +recipe=my_recipe output_dir=runs/first", "trainctl eval runs/first")


def run(arguments: list[str]) -> int:
    """Write the starter project, and return the exit status."""
    parser = Parser(
        "init", "Write a small working project. A file that is already there is kept.", "  trainctl init demo"
    )
    parser.add_argument("folder", metavar="DIR", help="a new or existing folder")
    folder = absolute(parser.parse(arguments).folder)

    # An installer may have put compiled files beside the templates.
    templates = sorted(path for path in _STARTER.rglob("*") if path.suffix in (".py", ".yaml", ".md"))
    names = [template.relative_to(_STARTER) for template in templates]
    for parent in sorted({parent for name in names for parent in (folder / name).parents}):
        if parent.is_file():
            raise InputError(f"{parent} is a file, so the project cannot be written there. Choose another folder.")
    for template, name in zip(templates, names, strict=True):
        log.info(f"wrote {name}" if _create(folder / name, template) else f"kept  {name}, which was already there")

    commands = _COMMANDS if folder == Path.cwd() else (_cd_command(folder), *_COMMANDS)
    log.info("\nTo train it:")
    print("\n".join(f"  {command}" for command in commands))
    return 0


def _cd_command(folder: Path) -> str:
    path = str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)
    if path.startswith("-"):  # it would be taken for a flag
        path = f"./{path}"
    return f"cd {shlex.quote(path)}"


def _create(path: Path, template: Path) -> bool:
    """Copy a template to `path` unless something is there, and return whether it was copied."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() or path.is_symlink():
            return False
        with path.open("xb") as file:
            file.write(template.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {cause(error)}.") from None
    return True
