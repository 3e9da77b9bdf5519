"""The `trainctl export` command."""

from pathlib import Path

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError

_SUFFIXES = {"onnx": ".onnx", "pt2": ".pt2", "torchscript": ".pt", "safetensors": ".safetensors", "hf": "", "peft": ""}
_EXAMPLES = """\
  trainctl export RUN --format onnx                 writes RUN/export/model.onnx and model.onnx.json
  trainctl export RUN --format onnx --int8          8-bit weights and activations, with what that costs
  trainctl export RUN --output deploy/food.pt2      the name gives the format"""


def run(arguments: list[str]) -> int:
    """Export a run's best checkpoint, and return the exit status."""
    parser = Parser("export", "Write a run's best model as a file that runs without trainctl.", _EXAMPLES)
    parser.add_run()
    parser.add_argument(
        "--format",
        choices=list(_SUFFIXES),
        help="hf writes a folder for from_pretrained, and peft only the LoRA adapters",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the type of an hf export's weights (default: a language model's published one, else float32)",
    )
    parser.add_argument("--int8", action="store_true", help="quantise an onnx file, and compare it with fp32")
    parser.add_argument("-o", "--output", metavar="PATH", help="a file or a folder (default: RUN/export/)")
    options = parser.parse(arguments)
    export_format = _choose_format(options.format, options.output)
    if options.int8 and export_format != "onnx":
        raise InputError("--int8 applies only to --format onnx.")
    if options.dtype and export_format != "hf":
        raise InputError("--dtype applies only to --format hf.")

    from trainctl.inference.export.command import export
    from trainctl.inference.protected import refuse_overwriting
    from trainctl.runner.restore import restore
    from trainctl.runtime import signals
    from trainctl.storage.locate import best_checkpoint, origin_of

    checkpoint = best_checkpoint(options.run)
    origin = origin_of(options.run)
    target = _choose_target(options.output, export_format, options.run, origin, checkpoint.step, options.int8)
    for written in (target, target.with_name(f"{target.name}.json")):
        refuse_overwriting(written, [checkpoint.config])
    trained = restore(checkpoint, origin, trust=options.trust)
    with signals.watching(quiet=True):
        if options.int8:
            from trainctl.runner.quantized_export import export_int8

            export_int8(options.run, options.trust, trained, checkpoint, target)
        else:
            export(trained, checkpoint, export_format, target, options.dtype)
    print(target)
    return 0


def _choose_format(requested: str | None, output: str | None) -> str:
    """Return the format that `--format` names or that the suffix of `--output` implies. The two must agree."""
    formats_by_suffix = {suffix: name for name, suffix in _SUFFIXES.items() if suffix}
    implied = formats_by_suffix.get(Path(output or "").suffix.lower())
    if requested and implied and requested != implied:
        raise InputError(f"--format is {requested}, but {output} is named as a {implied} file.")
    export_format = requested or implied
    if not export_format:
        raise InputError(f"Choose a --format: {', '.join(_SUFFIXES)}.")
    return export_format


def _choose_target(
    output: str | None, export_format: str, run: str, origin: Path | None, step: int, int8: bool
) -> Path:
    """Return the path to write.

    Nothing is written inside a checkpoint. By default its export goes to its run's folder or, if it has none, to the
    working directory.
    """
    from trainctl.core.schema import absolute
    from trainctl.storage.files import reachable
    from trainctl.storage.run import is_run

    is_whole_run = origin == absolute(run) and is_run(absolute(run))
    stem = "model" if is_whole_run else f"step-{step:06}"
    if int8:
        stem += "-int8"
    name = stem + ("-adapters" if export_format == "peft" else _SUFFIXES[export_format])
    if output is None:
        folder = origin / "export" if origin and is_run(origin) else Path.cwd() / "export"
        if folder.is_relative_to(Path.cwd()):
            folder = folder.relative_to(Path.cwd())
        return folder / name
    path = reachable(output)
    if export_format in ("hf", "peft"):
        if path.exists() and not path.is_dir():
            raise InputError(f"--output must be a folder, and {path} is not.")
        return path
    if path.exists() and not path.is_dir() and not path.is_file():
        raise InputError(f"--output must be a file or a folder, and {path} is not.")
    return path / name if path.is_dir() or output.endswith("/") else path
