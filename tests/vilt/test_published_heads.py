"""Fine-tuned checkpoints from and to `transformers`, against its own classes."""

import pytest
import torch
from PIL import Image

import trainctl
from tests.support import runs
from tests.support.commands import cli, sabotage
from tests.vilt.task_support import RECIPES, job, predicted
from tests.vilt.vilt_support import IMAGES, SHAPE, WORDS, inputs, pairs, stir, tiny

ANSWERS = ["cat", "yes", "no", "2", "red", "don't know", "t shirt", "dog"]
CLASSES = {
    "vilt_vqa": ("ViltForQuestionAnswering", {"id2label": dict(enumerate(ANSWERS))}),
    "vilt_nlvr2": ("ViltForImagesAndTextClassification", {"num_images": 2, "modality_type_vocab_size": 3}),
    "vilt_irtr_coco": ("ViltForImageAndTextRetrieval", {}),
}
UNCHANGED = ["optimizer.lr=0", "max_duration=1ba"]


def published(recipe, **changes):
    import transformers

    name, options = CLASSES[recipe]
    torch.manual_seed(0)
    config = transformers.ViltConfig(**SHAPE, **IMAGES, vocab_size=len(WORDS), **options | changes)
    model = stir(getattr(transformers, name)(config))
    model.save_pretrained("published")
    return model


def batch(recipe):
    made = inputs()
    if recipe == "vilt_nlvr2":
        made |= {name: torch.stack([made[name], made[name].roll(1, 0)], 1) for name in ("pixel_values", "pixel_mask")}
    return made


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fine_tuned_checkpoint_gives_the_logits_of_transformers(hub, recipe):
    reference = published(recipe)
    cli("fit", *job(hub, recipe), "model.pretrained=./published", *UNCHANGED, "output_dir=run")
    trained = trainctl.load("run")
    runs.assert_close(trained(**batch(recipe)), reference(**batch(recipe)).logits.detach(), 1e-5)
    assert recipe != "vilt_vqa" or trained.classes == ANSWERS


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_gives_the_predictions_in_transformers(hub, recipe):
    import transformers

    cli("fit", *job(hub, recipe), "optimizer.lr=0.01", "max_duration=2ba", "output_dir=run")
    assert "Warning" not in cli("export", "run", "--format", "hf", "--output", "folder").err
    model = getattr(transformers, CLASSES[recipe][0]).from_pretrained("folder")
    trained = trainctl.load("run")
    runs.assert_close(model(**batch(recipe)).logits.detach(), trained(**batch(recipe)), 1e-5)

    images = [Image.linear_gradient("L").resize(size).convert("RGB") for size in ((150, 100), (80, 80))]
    processor = transformers.ViltProcessor.from_pretrained("folder")
    if recipe == "vilt_nlvr2":
        encoded = processor(images, "a red pie", return_tensors="pt")
        encoded |= {name: encoded[name][None] for name in ("pixel_values", "pixel_mask")}
        row = trained.predict({"left_image": images[0], "right_image": images[1], "text": "a red pie"})[0]
    else:
        encoded = processor(images[0], "a red pie", return_tensors="pt")
        row = trained.predict({"image": images[0], "text": "a red pie"})[0]
    logits = model(**encoded).logits[0].detach()
    if recipe == "vilt_irtr_coco":
        assert row["prediction"] == pytest.approx(logits.item(), abs=0.01)
    else:
        confidences = logits.sigmoid() if recipe == "vilt_vqa" else logits.softmax(0)
        assert model.config.id2label[int(logits.argmax())] == row["prediction"]
        assert row["confidence"] == pytest.approx(confidences.max().item(), abs=0.01)


@pytest.mark.slow
def test_answers_that_a_checkpoint_lacks_are_added_without_changing_its_choices(hub):
    known = ["cat", "Yes", "no"]
    reference = published("vilt_vqa", id2label=dict(enumerate(known)))
    overrides = [*job(hub, "vilt_vqa"), "model.pretrained=./published"]
    cli("fit", *overrides, *UNCHANGED, "output_dir=run")
    trained = trainctl.load("run")
    logits = trained(**inputs())
    assert trained.classes == [*known, "2", "red", "don't know", "t shirt"] and (logits.argmax(1) < 3).all()
    runs.assert_close(logits[:, :3], reference(**inputs()).logits.detach(), 1e-5)

    overrides += ["checkpoint.interval=1ba", *sabotage("raise", 2)]
    with pytest.raises(ZeroDivisionError):
        cli("fit", *overrides, "output_dir=broken")
    cli("fit", *overrides, "output_dir=whole")
    cli("resume", "broken")
    runs.assert_same_ending("whole", "broken")


def test_a_pretraining_run_gives_the_score_and_the_second_image_its_start(hub):
    cli("fit", "+recipe=vilt_pretrain", f"data.train={pairs()}", *tiny(hub, False), "output_dir=pretrained")
    start = ["model.pretrained=./pretrained", *UNCHANGED]
    cli("fit", *job(hub, "vilt_irtr_coco"), *start, "output_dir=retrieval")
    matching = trainctl.load("pretrained").task((inputs(), None)).detach()
    runs.assert_close(trainctl.load("retrieval")(**inputs())[:, 0], matching[:, 1], 1e-5)
    assert len(predicted("retrieval", "pairs/all.csv")) == 27

    cli("fit", *job(hub, "vilt_nlvr2"), *start, "output_dir=reasoning")
    name = "backbone.embeddings.token_type_embeddings.weight"
    assert torch.equal(runs.tensors("reasoning")[name], runs.tensors("pretrained", which="best")[name][[0, 1, 1]])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fine_tuned_run_passes_on_its_head(hub, recipe):
    cli("fit", *job(hub, recipe), "max_duration=1ba", "output_dir=first")
    cli("fit", *job(hub, recipe), "model.pretrained=./first", *UNCHANGED, "seed=5", "output_dir=second")
    runs.assert_close(runs.tensors("second"), runs.tensors("first"))
