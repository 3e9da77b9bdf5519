"""Finding whether a project's own code defines a dotted name. Its source is read, and none of it is run."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_MAX_HOPS = 20


class Project:
    """The Python files in `root` and `root/src`, except those in `excluded`."""

    def __init__(self, root: Path, excluded: Path | None) -> None:
        self._roots = (root, root / "src")
        self._excluded = excluded
        self._visited: set[str] = set()

    def source_of(self, target: str) -> bool | str:
        """Return True if the project defines `target`, its outside name if the project only imports it, else False."""
        self._visited = set()
        return self._follow(target.split("."), 0) if self._root_of(target.partition(".")[0]) else False

    def _follow(self, parts: list[str], hops: int) -> bool | str:
        """Follow a dotted name through the project's files. The result is as for `source_of`."""
        path = self._root_of(parts[0])
        if path is None:
            return ".".join(parts)
        if hops > _MAX_HOPS or ".".join(parts) in self._visited:
            return False
        self._visited.add(".".join(parts))
        depth = 0  # how many of the parts name the module
        file = None
        for part in parts[:-1]:
            if (path / f"{part}.py").is_file() and not (path / part / "__init__.py").is_file():
                depth += 1
                file = path / f"{part}.py"
                break
            if not (path / part).is_dir():
                break
            path /= part
            depth += 1
            file = path / "__init__.py"
        if file is None or self._is_excluded(file):
            return False
        try:
            tree = ast.parse(file.read_bytes())
        except SyntaxError:
            return True  # it cannot run either, and importing it shows the user where the mistake is
        except (OSError, ValueError):
            return False
        module = parts[:depth]
        package = module if file.stem == "__init__" else module[:-1]
        return self._follow_binding(tree.body, parts[depth:], module, package, hops)

    def _follow_binding(
        self, body: list[ast.stmt], names: list[str], module: list[str], package: list[str], hops: int
    ) -> bool | str:
        """Follow the last statement of `body` that binds the first of `names`."""
        name, *rest = names
        for node in reversed(list(_statements(body))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                methods = [member.name for member in _statements(node.body) if isinstance(member, ast.FunctionDef)]
                # An inherited method may be a library's, and read a pickle.
                return not rest or (isinstance(node, ast.ClassDef) and len(rest) == 1 and rest[0] in methods)
            if isinstance(node, ast.Import):
                for alias in node.names:
                    if (alias.asname or alias.name.partition(".")[0]) == name:
                        imported = alias.name if alias.asname else name
                        return self._follow([*imported.split("."), *rest], hops + 1)
            elif isinstance(node, ast.ImportFrom):
                source = package[: len(package) + 1 - node.level] if node.level else []
                if node.module:
                    source += node.module.split(".")
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self._follow([*source, alias.name, *rest], hops + 1)
                    if alias.name == "*" and self._follow([*source, *names], hops + 1) is True:
                        return True
            elif isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
                value = node.value
                if isinstance(value, ast.Call) and ast.unparse(value.func).endswith("partial") and value.args:
                    value = value.args[0]
                if isinstance(value, ast.Name | ast.Attribute):
                    return self._follow([*module, *ast.unparse(value).split("."), *rest], hops + 1)
                return isinstance(value, ast.Lambda) and not rest
        return False

    def _root_of(self, name: str) -> Path | None:
        """Return the folder that the top-level module `name` would be imported from, if that is in the project."""
        if name in sys.stdlib_module_names:  # a folder called `os` does not make `os` the project's
            return None
        first, source = self._roots
        if any(path.is_file() for path in (first / f"{name}.py", first / name / "__init__.py")):
            loaded = getattr(sys.modules.get(name), "__file__", None)
            if name not in sys.modules or (loaded and Path(loaded).resolve().is_relative_to(first.resolve())):
                return first
        # A folder without __init__.py gives way to an installed package, and src/ counts only if it is installed.
        places = [Path(place).parent.resolve() for place in _installed_at(name)]
        for root in (first, source):
            if root.resolve() in places or (not places and root is first and (root / name).is_dir()):
                return root
        return None

    def _is_excluded(self, path: Path) -> bool:
        return self._excluded is not None and path.resolve().is_relative_to(self._excluded)


def _installed_at(name: str) -> list[str]:
    """Return the paths that Python would import a top-level module from."""
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return list(spec.submodule_search_locations or [spec.origin or "/"])


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of `body`, including those under `if`, `try` and `with`."""
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try | ast.With):
            blocks = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
            for block in [*(handler.body for handler in getattr(node, "handlers", [])), *blocks]:
                yield from _statements(block)
