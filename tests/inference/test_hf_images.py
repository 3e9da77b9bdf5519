"""`model=hf_classifier` on images, against the pipeline of `transformers`."""

import numpy as np
import pytest
import torch
from PIL import Image

import trainctl
from tests.inference.samples import fit, photos
from tests.support import runs
from tests.support.commands import cli, refused

transformers = pytest.importorskip("transformers", reason="needs the finetune extra")

SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
CROP = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
MODELS = {
    "vit": ("ViTModel", SHAPE | {"intermediate_size": 16}, "ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
    "dinov2": ("Dinov2Model", SHAPE, "BitImageProcessor", CROP),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    ),
}


def job(kind):
    name, shape, processor, settings = MODELS[kind]
    torch.manual_seed(0)
    getattr(transformers, name)(transformers.CONFIG_MAPPING[kind](**shape)).save_pretrained("published")
    getattr(transformers, processor)(**settings).save_pretrained("published")
    photos("photos", 4)
    return ["data=image_folder", "data.root=photos", "model=hf_classifier", "model.name=published", "max_duration=2ep"]


@pytest.mark.parametrize(("kind", "rank"), [("vit", "null"), ("dinov2", 2), ("resnet", "null")])
def test_it_takes_the_models_processor_and_exports_for_the_pipeline(kind, rank):
    fit(*job(kind), f"model.lora.rank={rank}")
    trained = trainctl.load("run")
    noise = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((96, 60), Image.Resampling.BICUBIC)
    published = transformers.AutoImageProcessor.from_pretrained("published")(image, return_tensors="pt")
    ours = trained.preprocessor.to_model(trained.preprocessor.collate([trained.preprocessor.encode(image)]))
    runs.assert_close(ours, published["pixel_values"], 0.04)

    cli("export", "run", "--format", "hf", "--output", "folder")
    theirs = transformers.pipeline("image-classification", "folder", device="cpu")(image, top_k=3)
    row = trained.predict(image, top_k=3)[0]
    expected = {row[f"prediction{end}"]: row[f"confidence{end}"] for end in ("", "_2", "_3")}
    assert {entry["label"]: entry["score"] for entry in theirs} == pytest.approx(expected, abs=2e-3)
    assert trained.embed(image).shape == (1, 32 if kind == "dinov2" else 16)


def test_a_model_type_alone_takes_the_datas_shape():
    options = "+model.options={hidden_size:16,num_hidden_layers:1,num_attention_heads:2,patch_size:4}"
    fit(*job("vit"), "model.name=vit", "model.pretrained=false", options, "data.image_size=12", "data.channels=1")
    assert trainctl.load("run")(torch.zeros(2, 1, 12, 12)).shape == (2, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.image_size=48"], "only images of 32x32"),
        (["data.channels=1"], "3 channels"),
        (["model.name=bert", "model.pretrained=false"], "is no image model"),
    ],
)
def test_mistakes_are_named(overrides, message):
    assert message in refused("fit", *job("vit"), *overrides)
