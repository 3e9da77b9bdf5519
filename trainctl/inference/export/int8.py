"""Quantising an ONNX file to 8 bits with ONNX Runtime."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainctl.inference.export.formats import Reloaded
from trainctl.inference.export.signature import Tensors
from trainctl.utils.extras import require

_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_TIMED_SECONDS = 0.5
_MIN_TIMED_RUNS = 3


def quantize(source: Path, target: Path, calibration: Iterable[Tensors]) -> None:
    """Write a copy of an ONNX file with 8-bit weights and activations, whose ranges are those seen on `calibration`."""
    onnx = require("onnx", "deploy")
    quantization = require("onnxruntime.quantization", "deploy")
    model = onnx.load(source)
    input_names = [node.name for node in model.graph.input]
    feeds = ({name: inputs[name].contiguous().numpy() for name in input_names} for inputs in calibration)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> Any:
            return next(feeds, None)

    # A transformer's residual stream has outliers that 8 bits cannot hold, so only its products are quantised.
    is_transformer = any(node.op_type in ("LayerNormalization", "Softmax") for node in model.graph.node)
    quantization.quantize_static(
        source,
        target,
        Reader(),
        op_types_to_quantize=_PRODUCTS if is_transformer else None,
        per_channel=True,
        reduce_range=True,  # full weights overflow on processors without VNNI
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        extra_options={
            "CalibMovingAverage": True,  # of each batch's range, which one outlier cannot stretch
            "MatMulConstBOnly": True,
            "OpTypesToExcludeOutputQuantization": _PRODUCTS if is_transformer else [],
        },
    )


def seconds_per_run(run: Reloaded, inputs: Tensors) -> float:
    """Return the shortest time that a file takes on one batch."""
    times: list[float] = []
    while len(times) < _MIN_TIMED_RUNS or sum(times) < _TIMED_SECONDS:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return min(times)
