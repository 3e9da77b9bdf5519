"""Pretrained timm and torchvision models. Their weights are put where the libraries look before they download."""

from pathlib import Path

import pytest
import torch
import torchvision

from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from trainctl import InputError
from trainctl.models import parts, timm_model, torchvision_model

SMALL = "shufflenet_v2_x0_5"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Stands random weights in for a torchvision model's, and fails any download."""

    def offline(*arguments, **keywords):
        raise OSError("no route to host")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)

    def publish(name, **arguments):
        path = tmp_path / "torch/hub/checkpoints" / Path(torchvision.models.get_model_weights(name).DEFAULT.url).name
        path.parent.mkdir(parents=True)
        torch.save(torchvision.models.get_model(name, **arguments).state_dict(), path)
        return path

    return publish


@pytest.mark.parametrize(
    "name",
    [SMALL, *(pytest.param(name, marks=pytest.mark.slow) for name in ("mnasnet0_5", "squeezenet1_1", "googlenet"))],
)
def test_torchvision_weights_give_torchvisions_outputs(name, published):
    published(name, **({"init_weights": False} if name == "googlenet" else {}))
    theirs, images = torchvision.models.get_model(name, weights="DEFAULT").eval(), torch.randn(2, 3, 64, 64)
    ours, restored = (torchvision_model(name, 1000, pretrained=True, restored=each).eval() for each in (False, True))
    restored.load_state_dict(ours.state_dict())
    runs.assert_close([ours(images), restored(images)], [theirs(images)] * 2)
    assert ours.preprocessing == restored.preprocessing


def test_a_new_head_grey_filters_and_the_weights_own_preprocessing(published):
    source = torch.load(published(SMALL))
    model = torchvision_model(SMALL, 5, 1, pretrained="imagenet1k_v1")
    assert model.fc.out_features == 5 and model.conv5[0].weight.equal(source["conv5.0.weight"])
    runs.assert_close(model.conv1[0].weight.data, source["conv1.0.weight"].sum(1, keepdim=True))
    mean, std = pytest.approx([0.449]), pytest.approx([0.226])
    assert model.preprocessing == {
        "size": [224, 224],
        "crop_ratio": 0.875,
        "interpolation": "bilinear",
        "mean": mean,
        "std": std,
    }
    assert not hasattr(torchvision_model(SMALL, 5), "preprocessing")


def test_a_resume_downloads_nothing_and_a_failed_download_is_a_short_error(published):
    path = published(SMALL)
    arguments = [*job("pictures", None, 8, 0), f"model={SMALL}", "model.pretrained=true", "freeze=backbone"]
    cli("fit", *arguments, *sabotage("SIGTERM", 1), "output_dir=run", status=143)
    source = torch.load(path)
    path.unlink()
    cli("resume", "run")
    assert all(value.equal(source[name]) for name, value in runs.tensors("run").items() if not name.startswith("fc"))
    err = refused("fit", *arguments)
    assert "no route to host" in err and str(path.parent) in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model=resnet18", "model.pretrained=IMAGENET1K_V9"], "Did you mean 'IMAGENET1K_V1'"),
        (["model=resnet18", "model.pretrained=true", "model.stem=cifar"], "imagenet stem"),
        (["model=resnet18", "+model.options.weights=DEFAULT"], "Set model.pretrained"),
        (["model=timm", "model.name=resnet19"], "Did you mean 'resnet18'"),
        (["model=timm", "model.name=resnet18.a9_in1k"], "timm has no weights"),
        (["model=timm", "model.name=timm/resnet18.a1_in1k"], "hf-hub:timm/resnet18.a1_in1k"),
        (["model=timm", "+model.options.colour=red"], "'model.options'"),
        (["model=timm", "model.name=local-dir:gone", "model.pretrained=true"], "Check the folder"),
    ],
)
def test_mistakes_in_a_models_name_are_named(overrides, words):
    if "model=timm" in overrides:
        pytest.importorskip("timm")
    assert words in refused("fit", *job("pictures", None), *overrides)


def test_timm_weights_and_preprocessing_from_a_folder():
    timm = pytest.importorskip("timm")
    source = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(source, "folder", safe_serialization=True)
    model = timm_model("local-dir:folder", 5, pretrained=True)
    assert all(value.equal(source.state_dict()[name]) for name, value in model.state_dict().items() if "fc" not in name)
    known = timm.data.resolve_model_data_config(source)
    assert model.preprocessing["size"] == list(known["input_size"][1:]) and model.preprocessing["mean"] == list(
        known["mean"]
    )
    assert model.preprocessing == timm_model("test_resnet", 5, pretrained=True, restored=True).preprocessing


def test_a_timm_transformer_from_scratch_takes_the_size_of_the_data():
    pytest.importorskip("timm")
    cli("fit", *job("pictures", None, 8, 0), "model=timm", "model.name=test_vit", "output_dir=run")
    assert runs.tensors("run")["pos_embed"].shape[1] == 2  # one patch and the class token


@pytest.mark.slow
def test_timms_published_resnet18():
    timm = pytest.importorskip("timm")
    try:
        ours = timm_model("resnet18", 1000, pretrained=True).eval()
    except InputError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
    images = torch.randn(1, 3, 64, 64)
    runs.assert_close(ours(images), timm.create_model("resnet18.a1_in1k", True).eval()(images))
    assert (ours.preprocessing["crop_ratio"], ours.preprocessing["interpolation"]) == (0.95, "bicubic")


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("resnet18", "fc"),
        ("vgg11", "classifier.6"),
        ("squeezenet1_1", "classifier.1"),
        ("vit_b_32", "heads.head"),
        ("swin_t", "head"),
    ],
)
def test_head_is_the_output_layer(name, head):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    assert parts.head(model) == [model.get_submodule(head)]
