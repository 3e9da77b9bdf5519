"""`export --int8`, against the file's own outputs in onnxruntime."""

import json
from pathlib import Path

import numpy as np
import pytest

import trainctl
from tests.inference.samples import parsed
from tests.support.commands import cli, refused
from tests.support.tiny_recipes import tiny

onnx = pytest.importorskip("onnx", reason="needs the deploy extra")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the deploy extra")


def quantization(path):
    return json.loads(Path(f"{path}.json").read_text())["quantization"]


def has_8_bit_matrices(path):
    tensors = onnx.load(path).graph.initializer
    return any(tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1 for tensor in tensors)


@pytest.mark.slow
def test_the_score_is_that_of_the_written_file(number_run):
    result = cli("export", number_run, "--int8", "--output", "model.onnx")
    about = quantization("model.onnx")
    assert has_8_bit_matrices("model.onnx") and about["metric"] == "val/mae"
    assert about["fp32"]["score"] == pytest.approx(
        json.loads(cli("eval", number_run, "--json").out)["val/mae"], abs=1e-4
    )
    assert all(word in result.err for word in ("samples/s", "fp32", "int8", f"{about['int8']['score']:.4f}"))

    trained = trainctl.load(number_run)
    held = parsed((number_run / "holdout.csv").read_text())
    inputs = trained.preprocessor.collate([trained.preprocessor.encode(row["input"]) for row in held])
    (values,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {name: each.numpy() for name, each in inputs.items()}
    )
    labels = np.array([row["label"].split("|") for row in held], float)
    error = np.abs(values - labels).mean()
    assert about["int8"]["score"] == pytest.approx(error, rel=1e-3) and about["int8"]["score"] != about["fp32"]["score"]


@pytest.mark.slow
def test_a_convolutional_model_shrinks_and_keeps_its_accuracy(photo_run):
    cli("export", photo_run, "--int8", "--output", "model.onnx")
    about = quantization("model.onnx")
    assert about["int8"]["bytes"] == Path("model.onnx").stat().st_size < about["fp32"]["bytes"] / 2
    assert about["int8"]["score"] == about["fp32"]["score"] == 1 and about["calibration_samples"] == 24
    assert "trainctl.json" in onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map


def test_what_cannot_be_scored_is_refused(photo_run):
    assert "only to --format onnx" in refused("export", photo_run, "--format", "pt2", "--int8")
    cli("fit", *tiny("vilt_irtr_coco"), "max_duration=1ba", "output_dir=run")
    assert "cannot score a file for Retrieval" in refused("export", "run", "--format", "onnx", "--int8")
    assert not Path("run/export").exists()
