"""Rebuilding a run's preprocessor from the description in its checkpoint."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from trainctl.core.batch_spec import input_node
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import CUSTOM, Preprocessor
from trainctl.data.tensors import TensorPreprocessor
from trainctl.utils.errors import InputError

BUNDLED = {
    "image": "trainctl.data.image.preprocessor:ImagePreprocessor",
    "image_with_boxes": "trainctl.data.boxes.preprocessor:BoxPreprocessor",
    "image_with_mask": "trainctl.data.masks.preprocessor:MaskPreprocessor",
    "text": "trainctl.data.text.prompts:text_preprocessor",
    "characters": "trainctl.data.text.preprocessor:CharacterPreprocessor",
    "image_text": "trainctl.data.image_text.preprocessor:image_text_preprocessor",
    "image_question": "trainctl.data.questions.preprocessor:QuestionPreprocessor",
    "image_pair_text": "trainctl.data.image_pairs.preprocessor:ImagePairPreprocessor",
    "image_caption": "trainctl.data.image_text.preprocessor:CompletePairPreprocessor",
}
"""By the stored `type`, what builds a preprocessor from the stored settings. Only the one in use is imported."""


def bundled_preprocessor(settings: Mapping[str, Any]) -> Any:
    """Build one of the `BUNDLED` preprocessors."""
    return pkgutil.resolve_name(BUNDLED[settings["type"]])(settings)


def takes_raw_inputs(info: DataInfo) -> bool:
    """Whether the data says how a file or a text becomes the model's input."""
    return info.preprocessing.get("type") in (*BUNDLED, CUSTOM)


def preprocessor_for(info: DataInfo) -> Preprocessor | None:
    """Build the preprocessor that the data describes, or return None if it does not say what the model takes.

    A user's class is imported, so the description of a stored run must have passed the trust check.
    """
    settings = info.preprocessing
    if settings.get("type") in BUNDLED:
        return bundled_preprocessor(settings)
    if settings.get("type") == CUSTOM:
        return _custom(settings["_target_"], settings["arguments"])
    shape = _array_shape(info)
    if shape is None:
        return None
    noted = input_node(info.batch_spec)
    return TensorPreprocessor(shape, settings.get("dtype") or (noted["dtype"] if noted else "float32"))


def takes_arrays(info: DataInfo) -> bool:
    """Whether the model's input is one tensor, of the same known shape for every sample."""
    noted = input_node(info.batch_spec)
    varies = noted is not None and any(isinstance(size, str) for size in noted["shape"][1:])
    return not varies and _array_shape(info) is not None


def _array_shape(info: DataInfo) -> list[int] | None:
    noted = input_node(info.batch_spec)
    if info.input_shape is None and noted and all(isinstance(size, int) for size in noted["shape"][1:]):
        return noted["shape"][1:]
    return info.input_shape


def _custom(target: str, arguments: Mapping[str, Any]) -> Preprocessor:
    try:
        kind = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot find the run's preprocessor, {target}: {error}. Run this from its project.") from None
    if not (isinstance(kind, type) and issubclass(kind, Preprocessor)):
        raise InputError(f"The run's preprocessor, {target}, is not a trainctl.Preprocessor.")
    try:
        return kind(**arguments)
    except TypeError as error:
        raise InputError(f"{target} no longer takes the arguments that the run was trained with: {error}.") from None
