"""`trainctl export`."""

from pathlib import Path

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError

_SUFFIXES = {"onnx": ".onnx", "pt2": ".pt2", "torchscript": ".pt", "safetensors": ".safetensors", "hf": ""}
_EXAMPLES = """\
  trainctl export RUN --format onnx                 writes RUN/export/model.onnx and model.onnx.json
  trainctl export RUN --output deploy/food.pt2      the name gives the format"""


def run(arguments: list[str]) -> int:
    parser = Parser("export", "Write a run's best model as a file that runs without trainctl.", _EXAMPLES)
    parser.add_run()
    parser.add_argument("--format", choices=list(_SUFFIXES), help="hf is a folder for from_pretrained")
    parser.add_argument("-o", "--output", metavar="PATH", help="a file or a folder (default: RUN/export/)")
    options = parser.parse(arguments)
    form = _format(options.format, options.output)

    from trainctl.inference.export.command import export
    from trainctl.inference.protected import refuse_overwriting
    from trainctl.runner.restore import restore
    from trainctl.runtime import signals
    from trainctl.storage.locate import best_checkpoint, origin_of

    checkpoint, origin = best_checkpoint(options.run), origin_of(options.run)
    target = _target(options.output, form, options.run, origin, checkpoint.step)
    for written in (target, target.with_name(f"{target.name}.json")):
        refuse_overwriting(written, [checkpoint.config])
    trained = restore(checkpoint, origin, trust=options.trust)
    with signals.watching(quiet=True):
        export(trained, checkpoint, form, target)
    print(target)
    return 0


def _format(asked: str | None, output: str | None) -> str:
    suffix = Path(output or "").suffix.lower()
    implied = next((form for form, own in _SUFFIXES.items() if own and own == suffix), None)
    if asked and implied and asked != implied:
        raise InputError(f"--format is {asked}, but {output} is named as a {implied} file.")
    if not (form := asked or implied):
        raise InputError(f"Choose a --format: {', '.join(_SUFFIXES)}.")
    return form


def _target(output: str | None, form: str, run: str, origin: Path | None, step: int) -> Path:
    """A checkpoint is never written in: its export goes to its run's folder or, if it has none, to this one."""
    from trainctl.core.schema import absolute
    from trainctl.storage.files import reachable
    from trainctl.storage.run import is_run

    name = ("model" if origin == absolute(run) and is_run(origin) else f"step-{step:06}") + _SUFFIXES[form]
    if output is None:
        folder = origin / "export" if origin and is_run(origin) else Path.cwd() / "export"
        return (folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder) / name
    path = reachable(output)
    if path.exists() and not path.is_dir() and (form == "hf" or not path.is_file()):
        raise InputError(f"--output must be a {'folder' if form == 'hf' else 'file or a folder'}, and {path} is not.")
    return path / name if form != "hf" and (path.is_dir() or output.endswith("/")) else path
