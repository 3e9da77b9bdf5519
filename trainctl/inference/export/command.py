"""Writing a trained model as a file that runs without trainctl, and proving that it does."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from trainctl.inference.destination import staged, writing
from trainctl.inference.export.formats import GRAPH_FORMATS, METADATA, Plan, Reloaded
from trainctl.inference.export.hugging_face import name_outputs, save_generation_config, save_tokenizer
from trainctl.inference.export.signature import Signature, describe
from trainctl.inference.model import TrainedModel
from trainctl.storage import tensors
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.files import cause, to_json
from trainctl.utils.errors import InputError, RunError, TrainctlError, abridge
from trainctl.utils.messages import log

TOLERANCE = 1e-3
"""How far a file's output may be from the model's, as a share of the model's largest output."""

_TRACED = (2, 8)  # samples, and tokens in the longest text
_CHECKED = ((1, 5), (5, 24))


def export(trained: TrainedModel, checkpoint: Checkpoint, form: str, target: Path) -> None:
    """Write `target`, and beside it the description `target`.json. If anything fails, neither is touched."""
    if form == "hf":
        _export_pretrained(trained, checkpoint, target)
        return
    with staged(target) as aside:
        if form == "safetensors":
            description = _export_weights(trained, checkpoint, aside)
        else:
            description = _export_graph(trained, checkpoint, form, aside)
        with writing(target):
            aside.with_name(f"{aside.name}.json").write_text(to_json(description), "utf-8", "backslashreplace")


@torch.no_grad()
def _export_graph(trained: TrainedModel, checkpoint: Checkpoint, form: str, path: Path) -> dict[str, Any]:
    signature = Signature(trained)
    graph, cases = signature.graph, [signature.inputs(*size) for size in _CHECKED]
    # Outside `_library`, so that a user's error keeps its traceback.
    expected = [list(signature.outputs(inputs).values()) for inputs in cases]
    description = describe(trained, checkpoint, signature)
    outputs = [output["name"] for output in description["outputs"]]
    plan = Plan(graph, signature.inputs(*_TRACED), signature.axes, outputs, description)
    with _library(f"The model cannot be exported as {form}"):
        reloaded = GRAPH_FORMATS[form](plan, path)
    largest = max(_difference(reloaded, inputs, wanted, form) for inputs, wanted in zip(cases, expected, strict=True))
    for note in plan.notes:
        log.warning(note)
    where, sizes = " in onnxruntime" if form == "onnx" else "", " and ".join(str(count) for count, _ in _CHECKED)
    log.info(f"Checked{where} on batches of {sizes}: its outputs are within {largest:.1e} of the model's.")
    return description


def _difference(reloaded: Reloaded, inputs: dict[str, torch.Tensor], expected: list[torch.Tensor], form: str) -> float:
    failed = f"Nothing was written: on a batch of {len(next(iter(inputs.values())))}, the {form} file"
    with _library(f"{failed} does not run"):
        got = reloaded(inputs)
    if (shapes := [list(each.shape) for each in got]) != (wanted := [list(each.shape) for each in expected]):
        raise RunError(f"{failed} gives shapes {shapes}, and the model {wanted}. Does the model fix the batch size?")
    largest = 0.0
    for ours, theirs in zip(expected, got, strict=True):
        ours, theirs = ours.double(), theirs.double()
        gap = float(torch.where(ours == theirs, 0, ours - theirs).abs().max())  # a mask may be infinite in both
        if not gap <= TOLERANCE * max(1e-2, float(ours.nan_to_num(0, 0, 0).abs().max())):
            raise RunError(
                f"{failed} differs from the model by {gap:.3g}. Does the model branch on its input, keep state or "
                "draw random numbers in evaluation mode?"
            )
        largest = max(largest, gap)
    return largest


def _export_weights(trained: TrainedModel, checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    state, description = trained.model.state_dict(), describe(trained, checkpoint)
    weights = {name: tensors.snapshot(value) for name, value in state.items() if isinstance(value, torch.Tensor)}
    try:
        save_file(weights, path, metadata={"format": "pt", METADATA: json.dumps(description)})
    except (SafetensorError, OSError) as error:
        raise RunError(f"Could not write {path.name}: {cause(error)}.") from None
    path.chmod(path.parent.parent.stat().st_mode & 0o666)  # the library makes its files private, whatever the umask
    _require_equal(weights, tensors.read([path]))
    if left_out := [name for name in state if name not in weights]:
        log.warning(f"These entries of the state dict are not tensors, and are left out: {abridge(left_out, 3)}.")
    _warn_of_what_weights_lack(trained)
    return description


def _warn_of_what_weights_lack(trained: TrainedModel) -> None:
    held = "onnx, pt2 and torchscript hold that."
    if trained.surgery:
        log.warning(f"The weights are those of the model as changed by {abridge(trained.surgery)}. The formats {held}")
    if note := trained.task.output_spec().weights_note:
        log.warning(f"{note} The formats {held}")


def _export_pretrained(trained: TrainedModel, checkpoint: Checkpoint, folder: Path) -> None:
    model: Any = trained.model
    model = model.merged() if hasattr(model, "merged") else model  # with LoRA's adapters folded in
    if not (hasattr(model, "save_pretrained") and hasattr(model, "from_pretrained")):
        raise InputError(
            f"--format hf needs a Hugging Face model, with save_pretrained, and this one is a {type(model).__name__}. "
            "Use onnx, pt2, torchscript or safetensors."
        )
    if (source := (trained.info.architecture or {}).get("source")) and Path(source).resolve() == folder.resolve():
        raise InputError(f"{folder} holds the model that this run started from. Choose another --output.")
    name_outputs(trained, model)
    with staged(folder / METADATA) as aside:
        with _library("The model cannot be exported as hf"):
            model.save_pretrained(aside.parent)
            save_tokenizer(trained.info, aside.parent)
            save_generation_config(trained.info, aside.parent)
            reloaded = type(model).from_pretrained(aside.parent)
        _require_equal(model.state_dict(), reloaded.state_dict())
        with writing(folder):
            aside.write_text(to_json(describe(trained, checkpoint)), "utf-8", "backslashreplace")
    _warn_of_what_weights_lack(trained)


def _require_equal(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if odd := [name for name, value in ours.items() if name not in theirs or not torch.equal(value, theirs[name])]:
        raise RunError(f"Nothing was written: read back, the weights differ from the model's in {abridge(odd, 3)}.")


@contextmanager
def _library(failure: str) -> Iterator[None]:
    """Exporters print graphs, progress and advice that is not for our users. Their errors are cut to the cause."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except TrainctlError:
        raise
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        lines = [line.strip() for line in cause(root).splitlines() if line.strip()]
        advice = "" if isinstance(root, OSError) else "\nAnother --format may work; safetensors takes any model."
        raise RunError(f"{failure}:\n  {' '.join(lines[:2])[:400]}{_users_line(lines)}{advice}") from error
    finally:
        logging.disable(before)


def _users_line(lines: list[str]) -> str:
    """torch.export quotes the code at which it gave up, far down in its message."""
    places = [index for index, line in enumerate(lines[:-1]) if line.startswith('File "') and "/torch/" not in line]
    return f"\n  {lines[places[-1]]}\n    {lines[places[-1] + 1]}" if places else ""
