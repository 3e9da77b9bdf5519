"""`trainctl predict`."""

import codecs
import os
import re
from typing import Any

from trainctl.cli.arguments import Parser
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_EXAMPLES = """\
  trainctl predict RUN new_photos/ --output labels.csv
  trainctl predict RUN cat.jpg dog.png --top-k 3 --format jsonl
  trainctl predict RUN "A warm, funny film."
  trainctl predict RUN reviews.csv data.text_column=body      a table whose column has another name"""
_INPUTS = "images, folders, tables, .npy arrays or text; - reads one path or text a line from standard input"
_TABLE_KEYS = ("text_column", "image_column", "root", "header", "encoding", "delimiter")
_TASK_KEYS = ("tta", "tta_below", "threshold")


def run(arguments: list[str]) -> int:
    parser = Parser("predict", "Label inputs with a run's best checkpoint.", _EXAMPLES)
    parser.add_run()
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=_INPUTS)
    parser.add_argument("-o", "--output", metavar="FILE", help="a .csv, .tsv or .jsonl file (default: standard output)")
    parser.add_argument("--format", choices=["csv", "tsv", "jsonl"], help="default: by the file's name, else csv")
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="give the K likeliest classes")
    parser.add_argument(
        "--text", action="append", default=[], help="a text, never taken for a path; or the images' text"
    )
    parser.add_argument("--skip-damaged", action="store_true", help="name and pass over inputs that cannot be read")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="inputs per forward pass (default: 32)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps (default: auto)")
    options = parser.parse(arguments)
    if not options.inputs and not options.text:
        parser.error("name at least one INPUT")
    if options.top_k < 1 or options.batch_size < 1:
        raise InputError(f"{'--top-k' if options.top_k < 1 else '--batch-size'} must be at least 1.")

    from trainctl.inference.predict.rows import choose_format
    from trainctl.inference.protected import refuse_overwriting
    from trainctl.storage.files import reachable
    from trainctl.storage.locate import best_checkpoint, origin_of

    output = None if options.output in (None, "-") else reachable(options.output)
    form, checkpoint = choose_format(output, options.format), best_checkpoint(options.run)
    if output:
        refuse_overwriting(output, [checkpoint.config])
    inputs, table = _take_keys(options.inputs, checkpoint.config)

    from trainctl.inference.predict.command import Request, label
    from trainctl.inference.predict.rows import write_rows
    from trainctl.runner.restore import restore
    from trainctl.runtime import signals

    trained = restore(checkpoint, origin_of(options.run), device=options.device, trust=options.trust)
    request = Request(inputs, options.text, table, output, options.top_k, options.batch_size, options.skip_damaged)
    with signals.watching(quiet=True):
        count = write_rows(label(trained, request), output, form)
    if output:
        log.info(f"Wrote {count:,} {'row' if count == 1 else 'rows'} to {output}")
    return 0


def _take_keys(arguments: list[str], config: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The inputs, and the keys that say how to read a table. Any other key would be labelled as if it were text.

    The task's keys that act on a prediction are set in `config`, and checked when the task is built.
    """
    from trainctl.config import overrides

    task = config.get("task") or {}
    generation, own = task.get("generation") or {}, [key for key in _TASK_KEYS if key in task]
    inputs, table = [], dict[str, Any]()
    for argument in arguments:
        typed = re.fullmatch(r"\+*(\w+)(?:\.([\w.]+))?=(.*)", argument)
        if not typed or typed[1] not in config or os.path.exists(argument):  # noqa: PTH110  (it never raises)
            inputs.append(argument)
        elif typed[1] == "data" and typed[2] in _TABLE_KEYS:
            table[typed[2]] = _value(typed[2], typed[3])
        elif generation and typed[1] == "task" and (typed[2] or "").startswith("generation."):
            generation[typed[2].removeprefix("generation.")] = overrides.parse(argument).value
        elif typed[1] == "task" and typed[2] in own:
            task[typed[2]] = overrides.parse(argument).value
        else:
            of_task = [*own, *(f"generation.{key}" for key in generation)]
            keys = ", ".join([*(f"data.{key}" for key in _TABLE_KEYS), *(f"task.{key}" for key in of_task)])
            raise InputError(f"predict does not take '{argument}'. Its only keys are {keys}. See its --help for flags.")
    return inputs, table


def _value(key: str, text: str) -> Any:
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
    if key == "text_column" and text.startswith("[") and text.endswith("]"):
        return [_value(key, name.strip()) for name in text[1:-1].split(",")]
    return int(text) if text.isdecimal() else text.strip("'\"")
