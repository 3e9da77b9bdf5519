"""Summary values for TensorBoard's Images, Text and HParams tabs."""

import html
import io
import json
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from PIL.Image import Image
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_FLOAT, DT_STRING
from tensorboard.plugins.hparams import api_pb2
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from trainctl.utils.secrets import redact

END_TAG = "_hparams_/session_end_info"
_NOT_HYPERPARAMETERS = ("output_dir", "project_dir", "logger", "sweep", "display")
# These take a word or a number. TensorBoard then filters the column as text, and would hide the runs with a number.
_ALWAYS_TEXT = ("microbatch_size", "devices", "compile", "channels_last", "loader.", "distributed.")
_UNESCAPED = " !#$%&'()*+,/:;<=>?@[]^`{|}"
_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "failed": api_pb2.STATUS_FAILURE}


def images_value(tag: str, images: Sequence[Image], captions: Sequence[str]) -> Summary.Value:
    """Return the images as one grid, since TensorBoard has no captions and gives each image a slider of its own."""
    from trainctl.data.image.grid import image_grid

    alone = len(images) == 1 and not captions[0]
    sheet = (images[0] if alone else image_grid(images, [redact(caption) for caption in captions])).convert("RGB")
    png = io.BytesIO()
    sheet.save(png, "PNG")
    image = Summary.Image(height=sheet.height, width=sheet.width, colorspace=3, encoded_image_string=png.getvalue())
    return Summary.Value(tag=tag, image=image)


def text_value(tag: str, text: str) -> Summary.Value:
    """Return `text` in a form that TensorBoard shows as written.

    TensorBoard renders Markdown and some HTML, but changes nothing in a `<pre>` except tabs.
    """
    shown = "<pre>" + html.escape(redact(text)).replace("\t", "&#9;") + "</pre>"
    return _for_plugin("text", tag, TensorProto(dtype=DT_STRING, string_val=[shown.encode(errors="replace")]))


def hyperparameters_value(config: dict[str, Any]) -> Summary.Value:
    """Return the config as a row of the HParams tab.

    No experiment is declared, so TensorBoard takes the columns from all the runs that it finds.
    """
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    for key, value in _leaves({key: config[key] for key in config if key not in _NOT_HYPERPARAMETERS}):
        cell = data.session_start_info.hparams[_matchable(key)]
        plain = not key.startswith(_ALWAYS_TEXT)
        if plain and isinstance(value, bool):
            cell.bool_value = value
        elif plain and isinstance(value, int | float) and math.isfinite(value):
            cell.number_value = value
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            cell.string_value = _matchable(text)
    return _for_hparams("_hparams_/session_start_info", data)


def ending_values(status: str, best: dict[str, Any] | None) -> list[Summary.Value]:
    """Return the run's best score and final status.

    The HParams tab shows each metric's last value, so the best is a metric of its own.
    """
    values = []
    if best and best.get("value") is not None:
        values.append(_for_plugin("scalars", f"best/{best['metric']}", _number(best["value"])))
    if status in _STATUSES:  # an open TensorBoard keeps the first that it sees, and a stopped run will go on
        data = HParamsPluginData(session_end_info={"status": _STATUSES[status], "end_time_secs": time.time()})
        values.append(_for_hparams(END_TAG, data))
    return values


def is_ending(summary: Summary) -> bool:
    """Return whether `summary` came from `ending_values`."""
    return any(value.metadata.plugin_data.plugin_name == "scalars" or value.tag == END_TAG for value in summary.value)


def _leaves(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _matchable(text: str) -> str:
    """Percent-encode whatever JSON would escape.

    The tab's filters hold JSON-escaped values, and would hide a run whose value differs from its escaped form.
    """
    return quote(text.replace('"', "'"), safe=_UNESCAPED, errors="backslashreplace")


def _number(value: float) -> TensorProto:
    return TensorProto(dtype=DT_FLOAT, float_val=[value])


def _for_hparams(tag: str, data: HParamsPluginData) -> Summary.Value:
    return _for_plugin("hparams", tag, _number(0), data.SerializeToString())


def _for_plugin(plugin: str, tag: str, tensor: TensorProto, content: bytes = b"") -> Summary.Value:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin, content=content))
    return Summary.Value(tag=tag, metadata=metadata, tensor=tensor)
