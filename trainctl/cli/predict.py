"""`trainctl predict`."""

import argparse
import codecs
import os
import re
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError

if TYPE_CHECKING:
    from trainctl.inference.predict.results import Predictions
    from trainctl.storage.checkpoint import Checkpoint

_EXAMPLES = """\
  trainctl predict RUN new_photos/ --output labels.csv
  trainctl predict RUN cat.jpg dog.png --top-k 3 --format jsonl
  trainctl predict RUN "A warm, funny film."
  trainctl predict RUN reviews.csv data.text_column=body      a table whose column has another name
  trainctl predict RUN --split test                           a split of the run's own data
  trainctl predict RUN photos/ --output masks/                a mask for each photo, from a segmentation model"""
_INPUTS = "files, folders, tables, .npy arrays or text; - reads one path or text a line from standard input"
_TABLE_KEYS = ("root", "header", "encoding", "delimiter")
_OVERRIDE = re.compile(r"\+*(\w+)(?:\.([\w.]+))?=(.*)")
_BATCH_SIZE = 32


def run(arguments: list[str]) -> int:
    """Parse the command's arguments, and write the predictions."""
    options = _parse(arguments)

    from trainctl.inference.predict.rows import choose_format
    from trainctl.inference.protected import refuse_overwriting
    from trainctl.storage.files import reachable
    from trainctl.storage.locate import best_checkpoint

    output = None if options.output in (None, "-") else reachable(options.output)
    overlays = reachable(options.overlays) if options.overlays else None
    is_folder = output is not None and (output.is_dir() or options.output.endswith("/"))
    names_json = output is not None and output.suffix.lower() == ".json" and not options.format
    output_format = options.format if is_folder or names_json else choose_format(output, options.format)
    embeddings = reachable(options.embeddings) if options.embeddings else None
    if embeddings and (embeddings.suffix.lower() != ".npy" or embeddings.is_dir()):
        raise InputError(f"--embeddings writes a NumPy array, so give it a name in .npy, not {embeddings}.")
    checkpoint = best_checkpoint(options.run)
    for file in filter(None, (None if is_folder else output, embeddings)):
        refuse_overwriting(file, [checkpoint.config])
    drawn_above = 0.0
    is_typed = any(argument.startswith("task.threshold=") for argument in options.inputs)
    if options.format == "coco" and "threshold" in checkpoint.config.get("task", {}) and not is_typed:
        drawn_above = checkpoint.config["task"]["threshold"]
        options.inputs.insert(0, "task.threshold=0")  # mAP is taken over all detections

    from trainctl.inference.predict.results import Destinations, write_predictions
    from trainctl.runtime import signals

    with signals.watching(quiet=True), ExitStack() as stack:
        if options.split:
            predictions = stack.enter_context(_split_predictions(options, None if is_folder else output))
        else:
            predictions = _input_predictions(options, checkpoint, output, overlays)
        if predictions.outputs.kind == "mask" and output and not (output.suffix or output.exists() or options.format):
            is_folder = True
            output_format = None
        if names_json:
            submission = predictions.outputs.submission
            output_format = "submission" if submission and submission.form == "json" else choose_format(output)
        named = (Path(os.path.expanduser(argument)) for argument in options.inputs)  # noqa: PTH111  (it never raises)
        input_folders = list(filter(os.path.isdir, named))
        destinations = Destinations(
            output, output_format, is_folder, overlays, input_folders, embeddings, checkpoint.config, drawn_above
        )
        write_predictions(predictions, destinations)
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("predict", "Label inputs with a run's best checkpoint.", _EXAMPLES)
    parser.add_run()
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help=_INPUTS)
    add("--split", metavar="val|test", help="in place of inputs, a split of the run's data, or one set by name")
    add("-o", "--output", metavar="PATH", help="a .csv, .tsv or .jsonl file, or a folder for masks (default: print)")
    add(
        "--format",
        choices=["csv", "tsv", "jsonl", "coco", "submission"],
        help="the output's format (default: by the file's name, else csv)",
    )
    add("--overlays", metavar="DIR", help="also write each image with its mask or its boxes drawn on it")
    add("--embeddings", metavar="FILE", help="also write the features under the model's head, to a .npy file")
    add("--top-k", type=int, default=1, metavar="K", help="give the K likeliest classes")
    add(
        "--text",
        action="append",
        default=[],
        help="a text that is never taken for a path, or the text that goes with the images",
    )
    add("--skip-damaged", action="store_true", help="name and skip inputs that cannot be read")
    add("--batch-size", type=int, default=_BATCH_SIZE, metavar="N", help="inputs per forward pass (default: 32)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps (default: auto)")
    options = parser.parse(arguments)
    if not (options.inputs or options.text or options.split):
        parser.error("name at least one INPUT, or a --split")
    if options.top_k < 1 or options.batch_size < 1:
        raise InputError(f"{'--top-k' if options.top_k < 1 else '--batch-size'} must be at least 1.")
    return options


def _input_predictions(
    options: argparse.Namespace, checkpoint: "Checkpoint", output: Path | None, overlays: Path | None
) -> "Predictions":
    inputs, table = _take_keys(options, checkpoint)

    from trainctl.inference.predict.command import PredictRequest, predict_inputs
    from trainctl.inference.predict.results import Predictions
    from trainctl.runner.restore import restore
    from trainctl.storage.locate import origin_of

    trained = restore(checkpoint, origin_of(options.run), device=options.device, trust=options.trust)
    outputs = trained.task.output_spec()
    folders = [path for path in (output, overlays) if path and outputs.is_drawn and path.is_dir()]
    request = PredictRequest(
        inputs, options.text, table, output, options.top_k, options.batch_size, options.skip_damaged, folders
    )
    request.embeddings = Path(options.embeddings).expanduser() if options.embeddings else None
    return Predictions(outputs, predict_inputs(trained, request), trained.task, trained.info)


def _split_predictions(options: argparse.Namespace, output: Path | None) -> AbstractContextManager["Predictions"]:
    """The other arguments are then the keys that `trainctl eval` takes."""
    from trainctl.runner.evaluate import predicting_on_split
    from trainctl.runner.restore import find_device

    if options.text or not all(map(_OVERRIDE.fullmatch, options.inputs)):
        raise InputError("--split predicts on the run's own data, so it takes no other inputs.")
    if options.skip_damaged:
        raise InputError("With --split, leave out damaged files by data.skip_damaged=true.")
    device = find_device(options.device)
    devices = f"[{device.index or 0}]" if device.type == "cuda" else 1
    overrides = [f"accelerator={device.type}", f"devices={devices}", f"eval_batch_size={options.batch_size}"]
    arguments = [*overrides, "precision=fp32", *options.inputs]
    return predicting_on_split(options.run, arguments, options.split, options.top_k, options.trust, output)


def _take_keys(options: argparse.Namespace, checkpoint: "Checkpoint") -> tuple[list[str], dict[str, Any]]:
    """Separate the inputs from the keys that say how to read a table. Any other key would be labelled as a text.

    The task's `predict_options` are set in the checkpoint's config, and checked when the task is built.
    """
    inputs = []
    table: dict[str, Any] = {}
    for argument in options.inputs:
        typed = _OVERRIDE.fullmatch(argument)
        if not typed or typed[1] not in checkpoint.config or os.path.exists(argument):  # noqa: PTH110  (never raises)
            inputs.append(argument)
            continue
        key = typed[2] or ""
        if typed[1] == "data" and (key in _TABLE_KEYS or (key.endswith("_column") and key != "label_column")):
            table[key] = _table_value(key, typed[3])
        else:
            _set_task_option(argument, options, checkpoint)
    return inputs, table


def _set_task_option(argument: str, options: argparse.Namespace, checkpoint: "Checkpoint") -> None:
    from trainctl.config import overrides
    from trainctl.config.groups import TARGET, flatten
    from trainctl.config.imports import locate
    from trainctl.runner.restore import trusted_config
    from trainctl.storage.locate import origin_of

    target = trusted_config(checkpoint, ["task"], origin_of(options.run), options.trust)["task"][TARGET]
    names = getattr(locate(target, f"task.{TARGET}"), "predict_options", ())
    task = checkpoint.config["task"]
    override = overrides.parse(argument)
    group, *path = override.key.split(".")
    if group != "task" or not path or path[0] not in names:
        task_keys = flatten({"task": {name: task.get(name) for name in names}}) if names else ()
        keys = ", ".join([*(f"data.{key}" for key in ("text_column", "image_column", *_TABLE_KEYS)), *task_keys])
        raise InputError(f"predict does not take '{argument}'. Its only keys are {keys}. See its --help for flags.")
    for name in path[:-1]:
        if not isinstance(task.get(name), dict):
            task[name] = {}
        task = task[name]
    task[path[-1]] = override.value


def _table_value(key: str, text: str) -> Any:
    if key == "header":
        if text.lower() not in ("true", "false"):
            raise InputError(f"'data.header' must be true or false, not '{text}'.")
        return text.lower() == "true"
    if key == "root":
        return os.path.expanduser(text)  # noqa: PTH111  (it never raises)
    if key == "encoding":
        try:
            "".encode(codecs.lookup(text).name)
        except LookupError:
            raise InputError(f"'data.encoding': there is no text encoding '{text}'.") from None
        return text
    if key.endswith("_column") and text.startswith("[") and text.endswith("]"):
        return [_table_value(key, name.strip()) for name in text[1:-1].split(",")]
    return int(text) if text.isdecimal() else text.strip("'\"")
