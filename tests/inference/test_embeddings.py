"""`predict --embeddings` and `embed`, against the features that each library gives."""

import numpy as np
import pytest
import torch

import trainctl
from tests.inference.samples import fit, photos, predicted
from tests.support.commands import cli, job, refused
from trainctl.models.parts import head


def test_the_head_turns_each_row_into_its_inputs_logits(photo_run):
    paths = sorted(photos("new", 3, seed=70))
    with open("new/red/broken.png", "wb") as file:  # noqa: PTH123
        file.write(b"no image")
    flags = ["--embeddings", "out/features.npy", "--batch-size", "4", "--skip-damaged"]
    rows = predicted(photo_run, "new", *flags)
    features = np.load("out/features.npy")
    model = trainctl.load(photo_run)
    assert [row["input"] for row in rows] == paths and list(rows[0]) == ["input", "prediction", "confidence"]
    confidences = head(model.model)[0](torch.from_numpy(features)).softmax(1).amax(1)
    assert confidences.tolist() == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-5)
    assert features.dtype == np.float32 and len(np.unique(features, axis=0)) == 9
    np.testing.assert_allclose(model.embed(paths, batch_size=2), features, atol=1e-5)
    predicted(photo_run, "new", *flags, "task.tta=mirror")
    np.testing.assert_allclose(np.load("out/features.npy"), features, atol=1e-5)

    held = [photo_run.parent / "photos" / row["input"] for row in predicted(photo_run, "--split", "val", *flags[:4])]
    np.testing.assert_allclose(np.load("out/features.npy"), model.embed(held), atol=1e-5)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_a_timm_model_gives_its_pre_logits(name):
    pytest.importorskip("timm")
    photos("photos", 4)
    model = ["model=timm", f"model.name={name}", "model.pretrained=false"]
    fit("data=image_folder", "data.root=photos", "data.image_size=160", *model, "max_duration=1ba")
    trained = trainctl.load("run")
    images = torch.randn(2, 3, 160, 160)
    expected = trained.model.forward_head(trained.model.forward_features(images), pre_logits=True)
    np.testing.assert_allclose(trained.embed(images), expected.detach(), atol=1e-5)


def test_a_text_has_one_embedding_in_any_batch(text_run):
    model = trainctl.load(text_run)
    np.testing.assert_allclose(model.embed(["dull", "the film is warm"])[:1], model.embed("dull"), atol=1e-5)


def test_no_input_is_overwritten_and_a_failure_leaves_no_file(photo_run):
    cli("fit", *job(), "output_dir=run")
    inputs = np.zeros((3, *trainctl.load("run").info.input_shape), np.float32)
    np.save("inputs.npy", inputs)
    for source in ("inputs.npy", "."):
        assert "would overwrite an input" in refused("predict", "run", source, "--embeddings", "inputs.npy")
    assert "a name in .npy" in refused("predict", "run", "inputs.npy", "--embeddings", "features.csv")
    assert "Cannot read" in refused("predict", photo_run, "inputs.npy", "--embeddings", "features.npy")
    with pytest.raises(FileNotFoundError):
        np.load("features.npy")
