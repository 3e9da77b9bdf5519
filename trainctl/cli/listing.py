"""The `trainctl list` command."""

from typing import TYPE_CHECKING

from trainctl.cli.arguments import Parser
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS
from trainctl.utils.errors import InputError, suggest

if TYPE_CHECKING:
    from trainctl.config.layers import Library

_MIN_NAME_WIDTH = 22
_MIN_DESCRIPTION_WIDTH = 20


def run(arguments: list[str]) -> int:
    """Print the options of every config group, or of one, and return the exit status."""
    parser = Parser("list", "Show what can be chosen, with the working directory's own configs and recipes.")
    parser.add_argument("group", nargs="?", metavar="GROUP", help="only this group, such as recipe, model or data")
    wanted = parser.parse(arguments).group

    import textwrap

    from trainctl.config.layers import Library
    from trainctl.config.search import TorchvisionSource
    from trainctl.reports.terminal import output_width

    library = Library()
    width = output_width()
    groups = all_groups(library)
    if wanted:
        matches = [group for group in groups if wanted in (group, f"{group}s")]
        if not matches:
            raise InputError(f"Unknown group '{wanted}'. {suggest(wanted, groups)}")
        groups = matches
    for group in groups:
        print(f"{group}  ({_usage(group)})")
        names = library.options(group)
        column = max([_MIN_NAME_WIDTH, *map(len, names)])
        for name in names:
            lead = f"  {name:<{column}}  "
            description = library.description(f"{group}/{name}")
            lines = textwrap.wrap(description, max(width - len(lead), _MIN_DESCRIPTION_WIDTH), break_on_hyphens=False)
            print((lead + f"\n{' ' * len(lead)}".join(lines)).rstrip())
        if group == "model" and wanted:
            print("  and torchvision's:")
            print(textwrap.indent(textwrap.fill(" ".join(TorchvisionSource.names()), min(width - 4, 110)), "    "))
        print()
    return 0


def _usage(group: str) -> str:
    """Return the form of the override that chooses from a group."""
    if group in LIST_GROUPS:
        return f"'+{group}=[A,B]'"
    return f"{group}=NAME" if group in SINGLE_GROUPS else f"+{group}=NAME"


def all_groups(library: "Library") -> list[str]:
    """Return trainctl's config groups, then any that the project adds."""
    ours = ["recipe", *SINGLE_GROUPS, *LIST_GROUPS]
    return ours + [group for group in library.hydra.config_loader.list_groups("") if group not in (*ours, "hydra")]
