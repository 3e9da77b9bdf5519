"""The work of `trainctl export`: write a file that runs without trainctl, and check it against the model."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from trainctl.core.outputs import PairOutputs
from trainctl.inference.destination import staged, writing
from trainctl.inference.export.formats import GRAPH_FORMATS, METADATA, GraphExport, Reloaded
from trainctl.inference.export.hugging_face import (
    ADAPTER_FILE,
    cast_weights,
    name_outputs,
    require_adapters_only,
    save_adapters,
    save_generation_config,
    save_tokenizer,
)
from trainctl.inference.export.signature import Signature, Tensors, describe
from trainctl.inference.model import TrainedModel
from trainctl.models.hf_images import image_processor
from trainctl.storage import tensors
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.files import cause, to_json
from trainctl.utils.errors import InputError, RunError, TrainctlError, abridge
from trainctl.utils.messages import log

TOLERANCE = 1e-3
"""How far a file's output may be from the model's, as a fraction of the model's largest output."""

# Each size is a number of samples, and the number of tokens in the longest text.
_TRACED_SIZE = (2, 8)
_CHECKED_SIZES = ((1, 5), (5, 24))


def export(trained: TrainedModel, checkpoint: Checkpoint, form: str, target: Path, dtype: str | None = None) -> None:
    """Write `target`, and beside it the description `target`.json. If anything fails, neither is touched.

    `dtype` is that of the weights in an `hf` folder. By default a language model keeps the one it was published in.
    """
    if form == "hf":
        _export_pretrained(trained, checkpoint, target, dtype)
        return
    if form == "peft":
        _export_adapters(trained, checkpoint, target)
        return
    with staged(target) as temporary:
        if form == "safetensors":
            description = _export_weights(trained, checkpoint, temporary)
        else:
            description = export_graph(trained, checkpoint, form, temporary)
        with writing(target):
            temporary.with_name(f"{temporary.name}.json").write_text(to_json(description), "utf-8", "backslashreplace")


@torch.no_grad()
def export_graph(trained: TrainedModel, checkpoint: Checkpoint, form: str, path: Path) -> dict[str, Any]:
    """Write the model's graph, check the file on batches of other sizes, and return its description."""
    signature = Signature(trained)
    batches = [signature.inputs(*size) for size in _CHECKED_SIZES]
    # Outside `quiet_exporter`, so that a user's error keeps its traceback.
    expected = [list(signature.outputs(inputs).values()) for inputs in batches]
    description = describe(trained, checkpoint, signature)
    output_names = [output["name"] for output in description["outputs"]]
    example = signature.inputs(*_TRACED_SIZE)
    graph_export = GraphExport(signature.graph, example, signature.axes, output_names, description)
    with quiet_exporter(f"The model cannot be exported as {form}"):
        reloaded = GRAPH_FORMATS[form](graph_export, path)
    errors = [
        _check_outputs(reloaded, *case, form, signature.pair_outputs) for case in zip(batches, expected, strict=True)
    ]
    for note in graph_export.notes:
        log.warning(note)
    where = " in onnxruntime" if form == "onnx" else ""
    sizes = " and ".join(str(count) for count, _ in _CHECKED_SIZES)
    log.info(f"Checked{where} on batches of {sizes}: its outputs are within {max(errors):.1e} of the model's.")
    return description


def _check_outputs(
    reloaded: Reloaded, inputs: Tensors, expected: list[torch.Tensor], form: str, pair: PairOutputs | None
) -> float:
    """Run the file, and return its largest absolute error. Raise `RunError` if that is beyond the tolerance."""
    batch_size = len(next(iter(inputs.values())))
    failure = f"Nothing was written: on a batch of {batch_size}, the {form} file"
    with quiet_exporter(f"{failure} does not run"):
        actual = reloaded(inputs)
    file_shapes = [list(output.shape) for output in actual]
    model_shapes = [list(output.shape) for output in expected]
    if file_shapes != model_shapes:
        raise RunError(
            f"{failure} gives shapes {file_shapes}, and the model {model_shapes}. Does the model fix the batch size?"
        )
    if pair:
        expected, actual = pair(expected, actual)
    largest_error = 0.0
    for model_output, file_output in zip(expected, actual, strict=True):
        model_output = model_output.double()
        file_output = file_output.double()
        # Equal values are not subtracted, since a mask may be infinite in both.
        error = float(torch.where(model_output == file_output, 0, model_output - file_output).abs().max())
        scale = max(1e-2, float(model_output.nan_to_num(0, 0, 0).abs().max()))
        if not error <= TOLERANCE * scale:  # also true for NaN
            raise RunError(
                f"{failure} differs from the model by {error:.3g}. Does the model branch on its input, keep state or "
                "draw random numbers in evaluation mode?"
            )
        largest_error = max(largest_error, error)
    return largest_error


def _export_weights(trained: TrainedModel, checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    """Write the model's weights as safetensors, read them back, and return the file's description."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    state = trained.model.state_dict()
    description = describe(trained, checkpoint)
    weights = {name: tensors.snapshot(value) for name, value in state.items() if isinstance(value, torch.Tensor)}
    try:
        save_file(weights, path, metadata={"format": "pt", METADATA: json.dumps(description)})
    except (SafetensorError, OSError) as error:
        raise RunError(f"Could not write {path.name}: {cause(error)}.") from None
    path.chmod(path.parent.parent.stat().st_mode & 0o666)  # the library makes its files private, whatever the umask
    _require_equal(weights, tensors.read([path]))
    if left_out := [name for name in state if name not in weights]:
        log.warning(f"These entries of the state dict are not tensors, and are left out: {abridge(left_out, 3)}.")
    _warn_of_weights_only(trained)
    return description


def _warn_of_weights_only(trained: TrainedModel) -> None:
    """Warn of what the weights alone do not hold: model surgery, and what the task computes around the model."""
    advice = "The formats onnx, pt2 and torchscript hold that."
    if trained.surgery:
        log.warning(f"The weights are those of the model as changed by {abridge(trained.surgery)}. {advice}")
    if note := trained.task.output_spec().weights_note:
        log.warning(f"{note} {advice}")


def _export_pretrained(trained: TrainedModel, checkpoint: Checkpoint, folder: Path, dtype: str | None) -> None:
    """Write a folder for `from_pretrained`, and check the weights that it loads."""
    model: Any = trained.model
    if hasattr(model, "save_pretrained") or hasattr(model, "to_hugging_face"):
        trained.undo_surgery()
    if hasattr(model, "merged"):
        model = model.merged()  # with LoRA's adapters merged into the weights
    companions = []
    if hasattr(model, "to_hugging_face"):
        model, *companions = model.to_hugging_face(trained.info)
    elif getattr(model, "main_input_name", None) == "pixel_values":
        companions = list(filter(None, [image_processor(trained.info)]))
    if not (hasattr(model, "save_pretrained") and hasattr(model, "from_pretrained")):
        raise InputError(
            f"--format hf needs a Hugging Face model, with save_pretrained, and this one is a {type(model).__name__}. "
            "Use onnx, pt2, torchscript or safetensors."
        )
    name_outputs(trained, model)
    cast_weights(model, trained.info, dtype)
    with _hugging_face_folder(trained, checkpoint, folder, "hf") as temporary:
        for part in (model, *companions):
            part.save_pretrained(temporary)
        save_generation_config(trained.info, temporary)
        _require_equal(model.state_dict(), type(model).from_pretrained(temporary).state_dict())
    _warn_of_weights_only(trained)


def _export_adapters(trained: TrainedModel, checkpoint: Checkpoint, folder: Path) -> None:
    """Write a folder for peft, which names its base model and holds only the adapters."""
    require_adapters_only(trained, checkpoint)
    with _hugging_face_folder(trained, checkpoint, folder, "peft") as temporary:
        weights = save_adapters(trained, temporary)
        save_generation_config(trained.info, temporary)
        _require_equal(weights, tensors.read([temporary / ADAPTER_FILE]))
    if any(parameter.dtype is torch.uint8 for parameter in trained.model.parameters()):
        log.warning("The adapters were trained on a base in 4 bits. Open it in NF4 too, or use --format hf.")


@contextmanager
def _hugging_face_folder(trained: TrainedModel, checkpoint: Checkpoint, folder: Path, form: str) -> Iterator[Path]:
    """Yield a temporary folder for the weights, which then gets the tokenizer and takes the place of `folder`."""
    source = (trained.info.architecture or {}).get("source")
    if source and Path(source).resolve() == folder.resolve():
        raise InputError(f"{folder} holds the model that this run started from. Choose another --output.")
    other = "config.json" if form == "peft" else "adapter_config.json"
    if (folder / other).exists():  # transformers would load one on top of the other
        raise InputError(f"{folder} holds an export in another format ({other}). Choose another --output.")
    with staged(folder / METADATA) as temporary:
        with quiet_exporter(f"The model cannot be exported as {form}"):
            yield temporary.parent
            save_tokenizer(trained.info, temporary.parent)
        with writing(folder):
            temporary.write_text(to_json(describe(trained, checkpoint)), "utf-8", "backslashreplace")
            for path in temporary.parent.glob("*.safetensors"):  # the library makes them private, whatever the umask
                path.chmod(temporary.stat().st_mode)


def _require_equal(weights: dict[str, Any], loaded: dict[str, Any]) -> None:
    unequal = [name for name, value in weights.items() if name not in loaded or not torch.equal(value, loaded[name])]
    if unequal:
        raise RunError(f"Nothing was written: read back, the weights differ from the model's in {abridge(unequal, 3)}.")


@contextmanager
def quiet_exporter(failure: str) -> Iterator[None]:
    """Silence an exporter, and shorten its error to `failure` and the root cause.

    Exporters print graphs, progress and advice that is not meant for trainctl's users.
    """
    disabled_level = logging.root.manager.disable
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
        raise RunError(f"{failure}:\n  {' '.join(lines[:2])[:400]}{_user_frame(lines)}{advice}") from error
    finally:
        logging.disable(disabled_level)


def _user_frame(lines: list[str]) -> str:
    """Return the user's code at which `torch.export` failed, which it quotes far down in its message."""
    frames = [index for index, line in enumerate(lines[:-1]) if line.startswith('File "') and "/torch/" not in line]
    if not frames:
        return ""
    last = frames[-1]
    return f"\n  {lines[last]}\n    {lines[last + 1]}"
