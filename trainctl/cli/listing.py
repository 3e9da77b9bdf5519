"""`trainctl list`."""

from typing import TYPE_CHECKING

from trainctl.cli.arguments import Parser
from trainctl.config.groups import LIST_GROUPS, SINGLE_GROUPS
from trainctl.core.errors import InputError, suggest

if TYPE_CHECKING:
    from trainctl.config.layers import Library


def run(arguments: list[str]) -> int:
    parser = Parser("list", "Show what can be chosen, with the working directory's own configs and recipes.")
    parser.add_argument("group", nargs="?", metavar="GROUP", help="recipe, model, data, algorithm, ...")
    wanted = parser.parse(arguments).group

    import textwrap

    from trainctl.config.layers import Library
    from trainctl.config.search import TorchvisionSource

    library = Library()
    groups = all_groups(library)
    if wanted:
        matches = [group for group in groups if wanted in (group, f"{group}s")]
        if not matches:
            raise InputError(f"Unknown group '{wanted}'. {suggest(wanted, groups)}")
        groups = matches
    for group in groups:
        usage = f"'+{group}=[A,B]'" if group in LIST_GROUPS else f"{'+' * (group not in SINGLE_GROUPS)}{group}=NAME"
        print(f"{group}  ({usage})")
        for name in library.options(group):
            print(f"  {name:<24}{library.description(f'{group}/{name}')}".rstrip())
        if group == "model" and wanted:
            print("  and torchvision's:")
            print(textwrap.indent(textwrap.fill(" ".join(TorchvisionSource.names()), 110), "    "))
        print()
    return 0


def all_groups(library: "Library") -> list[str]:
    """Ours, then any that the project adds."""
    ours = ["recipe", *SINGLE_GROUPS, *LIST_GROUPS]
    return ours + [group for group in library.hydra.config_loader.list_groups("") if group not in (*ours, "hydra")]
