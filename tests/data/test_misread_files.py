"""Files whose plain reading would give a wrong sample or a wrong class."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainctl
from tests.data.making import class_folders, labels_in, ready, table
from tests.support.commands import cli, refused
from trainctl.data import ImageFolder, TextTable
from trainctl.data.image import decode
from trainctl.data.io.tables import read_table
from trainctl.data.preprocessors import bundled_preprocessor
from trainctl.models.published_preprocessing import attach_preprocessing
from trainctl.utils.errors import InputError

COLUMNS = {"text": "text", "label": "label"}


def jsonl(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def labelled(labels, name="t.csv"):
    return table(name, [("text", "label"), *((f"{name} {index}", label) for index, label in enumerate(labels))])


@pytest.mark.parametrize(
    ("dtype", "tops", "value", "pixel"),
    [
        (np.uint16, [255, 1000, 4095], 2000, 125),
        (np.uint16, [200, 255, 230], 200, 200),
        (np.uint16, [255, 4095, 65535], 32896, 128),
        (np.float32, [0.3, 1.0, 0.9], 0.2, 51),
    ],
)
def test_deep_images_share_one_scale_which_the_checkpoint_keeps(dtype, tops, value, pixel):
    for index, top in enumerate([*tops, tops[0]]):
        values = np.full((8, 8), min(value, top), dtype)
        values[0, 0] = top
        Path("scans", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"scans/{'ab'[index % 2]}/{index}.tif")
    cli("fit", "data=image_folder", "data.root=scans", "data.val_fraction=0", "max_duration=1ba", "output_dir=run")
    for brightest in (value, 2 * value - 1):
        values = np.full((8, 8), value, dtype)
        values[0, 0] = min(brightest, 65535)
        assert trainctl.load("run").preprocessor.pixels(Image.fromarray(values))[4, 4, 0] == pixel


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("zła pogoda, więc źle się czuję i nie mogę wyjść", "cp1250"), ("très bon café, déjà vu à Noël", "cp1252")],
)
def test_a_file_that_is_ascii_for_megabytes(text, encoding):
    Path("t.csv").write_bytes(
        b"text,label\n" + b"plain words only,a\n" * 150_000 + f'"{text}",b\n'.encode(encoding) * 3
    )
    assert list(read_table("t.csv", COLUMNS))[-1].cells["text"] == text


def test_utf_8_with_a_line_of_megabytes():
    text = "日本語の文章" * 200_000
    Path("t.csv").write_text(f"text,label\n{text},a\n", "utf-8")
    assert next(read_table("t.csv", COLUMNS)).cells["text"] == text


def test_json_keeps_white_space_in_texts_and_any_record_may_lack_a_field():
    path = jsonl(
        "t.jsonl", [{"label": " a"}, {"text": "    return y\n", "label": "b "}, {"text": " Paris.", "label": "a"}]
    )
    data = ready(TextTable(train=path, val_fraction=0))
    assert list(data.datasets["train"].samples.texts) == ["", "    return y\n", " Paris."]
    assert data.info.classes == ["a", "b"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "1.0", "0.0", "10.00", "2"], ["0", "1", "2", "10"]),
        (["007", "7", "1.10", "1.1"], ["007", "1.1", "1.10", "7"]),
        (["1.0", "1.1"], ["1.0", "1.1"]),
    ],
)
def test_whole_numbers_are_one_class_however_they_are_written(labels, classes):
    assert ready(TextTable(train=labelled(labels), label_type="single", val_fraction=0)).info.classes == classes


def test_a_validation_label_finds_the_one_class_that_it_fits():
    val = labelled(["POSITIVE", "negative.", "Ｐｏｓｉｔｉｖｅ", "3.0"], "v.csv")
    data = ready(TextTable(train=labelled(["positive", "negative", "3"]), val=val))
    assert labels_in(data, "val") == ["positive", "negative", "positive", "3"]
    with pytest.raises(InputError, match="no class 'Ab'"):
        ready(TextTable(train=labelled(["ab", "AB"]), val=labelled(["Ab"], "v.csv"), label_spellings="keep"))


def test_two_spellings_in_training_are_refused_until_merged_or_kept():
    options = {"train": labelled(["spam", "spam", "Spam.", "ham"]), "val_fraction": 0}
    with pytest.raises(InputError, match=r"'spam' and 'Spam\.'.*label_spellings=merge"):
        ready(TextTable(**options))
    assert labels_in(ready(TextTable(**options, label_spellings="merge")), "train") == ["spam"] * 3 + ["ham"]
    assert ready(TextTable(**options, label_spellings="keep")).info.classes == ["Spam.", "ham", "spam"]


@pytest.mark.parametrize(
    ("last", "kept"),
    [
        (("Total", "", 100), False),
        (("", "TOTAL:", 100), False),
        (("", "", 100), False),
        (("", "Average", 25), False),
        ((5, "total", 33), True),
        ((5, "", 33), True),
    ],
)
def test_a_row_of_totals_is_no_sample(last, kept):
    path = table("t.csv", [("id", "text", "price"), *((n, f"item {n}", 10 * n) for n in range(1, 5)), last])
    data = ready(TextTable(train=path, label_column="price", label_type="number", val_fraction=0))
    assert data.info.sizes == {"train": 5 if kept else 4}


def test_a_test_split_of_minus_ones_is_unlabelled_unless_that_is_a_class():
    test = labelled([-1, "-1.0"], "test.csv")
    assert list(ready(TextTable(train=labelled([0, 1]), test=test, val_fraction=0)).datasets) == ["train"]
    assert "test" in ready(TextTable(train=labelled([-1, 1]), test=test, val_fraction=0)).datasets


def test_the_delimiter_can_be_named():
    Path("t.txt").write_text("a;b;c:x\nd;e;f:y\n")
    data = ready(TextTable(train="t.txt", text_column=0, label_column=1, delimiter=":", header=False, val_fraction=0))
    assert data.info.classes == ["x", "y"]


PAIRS = [{"premise": f"Paris {n} is big", "hypothesis": f"it is {n}", "label": "ab"[n % 2]} for n in range(20)]


@pytest.mark.parametrize("as_list", [False, True])
def test_two_texts_are_a_pair_through_predict(as_list):
    records = [{"text": [each["premise"], each["hypothesis"]], "label": each["label"]} for each in PAIRS]
    columns = [] if as_list else ["data.text_column=[premise,hypothesis]"]
    path = jsonl("t.jsonl", records if as_list else PAIRS)
    cli(
        "fit",
        "data=text_table",
        "model=small_text",
        f"data.train={path}",
        *columns,
        "max_duration=2ba",
        "output_dir=run",
    )
    trained = trainctl.load("run")
    inputs = trained.preprocessor.collate([trained.preprocessor.encode(text="paris is big\tit is")])
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]
    (expected,) = trained.predict((PAIRS[0]["premise"], PAIRS[0]["hypothesis"]))
    for given in ([path], ["--text", PAIRS[0]["premise"], "--text", PAIRS[0]["hypothesis"]]):
        row = json.loads(cli("predict", "run", *given, "--format", "jsonl").out.splitlines()[0])
        assert row["confidence"] == pytest.approx(expected["confidence"], abs=1e-6)
    assert "takes a pair of texts" in refused("predict", "run", "one text")


@pytest.mark.slow
def test_a_pair_reaches_bert_and_its_exports_as_its_own_tokenizer_gives_it():
    transformers, onnxruntime = pytest.importorskip("transformers"), pytest.importorskip("onnxruntime")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "paris", "is", "big", "it"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    tokenizer.save_pretrained("bert")
    transformers.BertModel(transformers.BertConfig(vocab_size=9, initializer_range=1.0, **shape)).save_pretrained(
        "bert"
    )
    data = [f"data.train={jsonl('t.jsonl', PAIRS)}", "data.text_column=[premise,hypothesis]", "data.tokenizer=./bert"]
    cli(
        "fit",
        "data=text_table",
        "model=hf_classifier",
        "model.name=./bert",
        *data,
        "max_duration=2ba",
        "output_dir=run",
    )
    cli("export", "run", "--format", "hf", "--output", "out")
    cli("export", "run", "--output", "model.onnx")
    inputs = transformers.AutoTokenizer.from_pretrained("out")("Paris is big", "it is", return_tensors="pt")
    assert inputs["token_type_ids"].tolist() == [[0] * 5 + [1] * 3]
    logits = transformers.AutoModelForSequenceClassification.from_pretrained("out")(**inputs).logits.detach()
    (row,) = trainctl.load("run").predict([("Paris is big", "it is")])
    assert row["confidence"] == pytest.approx(float(logits.softmax(1).max()), abs=1e-5)
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {key: each.numpy() for key, each in inputs.items()}
    )
    np.testing.assert_allclose(exported, logits, atol=1e-4)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_tag_for_each_token_is_named_as_that(task):
    path = jsonl("t.jsonl", [{"text": ["Paris", "is", "big"], "label": ["B-LOC", "O", "O"]}] * 4)
    message = refused("check", "data=text_table", "model=small_text", f"data.train={path}", f"task={task}")
    assert "a label for each token" in message and "multilabel" not in message


def photo(size):
    coarse = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def pixels_for(model, image):
    preprocessor = bundled_preprocessor({"type": "image", "channels": 3, **model.preprocessing})
    return preprocessor.to_model(preprocessor.collate([preprocessor.encode(image)]))[0]


@pytest.mark.parametrize("size", [(97, 61), (50, 120)])
@pytest.mark.parametrize("ratio", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_own_transform(mode, ratio, size):
    timm = pytest.importorskip("timm")
    model = torch.nn.Identity()
    model.pretrained_cfg = {"input_size": (3, 32, 32), "crop_mode": mode, "crop_pct": ratio, "mean": (0.2, 0.5, 0.6)}
    attach_preprocessing(model, {"_target_": "timm.create_model", "pretrained": True})
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    torch.testing.assert_close(pixels_for(model, photo(size)), transform(photo(size)), atol=0.04, rtol=0)


@pytest.mark.parametrize("kind", ["ViT", "DeiT", "ConvNext", "CLIP"])
def test_a_hugging_face_models_own_processor(kind):
    transformers = pytest.importorskip("transformers")
    (processor := getattr(transformers, f"{kind}ImageProcessor")()).save_pretrained("weights")
    model = torch.nn.Identity()
    model.main_input_name, model.name_or_path = "pixel_values", "weights"
    attach_preprocessing(model, {})
    expected = processor(photo((400, 300)), return_tensors="pt")["pixel_values"][0]
    assert (pixels_for(model, photo((400, 300))) - expected).abs().mean() < 0.02


def test_a_vit_named_by_its_target_gets_its_own_mean_unless_one_is_given():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **shape)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")
    command = ["fit", "data=image_folder", f"data.root={class_folders('photos')}", "max_duration=1ba"]
    command += ["model._target_=transformers.ViTForImageClassification.from_pretrained", "+model._args_=[vit]"]
    cli(*command, "output_dir=own")
    cli(*command, "data.mean=0.25", "data.std=[0.1,0.2,0.3]", "output_dir=given")
    own, given = (trainctl.load(run, trust=True).info.preprocessing for run in ("own", "given"))
    assert (own["mean"], own["std"], own["size"]) == (pytest.approx([0.5] * 3), pytest.approx([0.5] * 3), [16, 16])
    assert (given["mean"], given["std"]) == ([0.25] * 3, [0.1, 0.2, 0.3])


def test_heic_photos_are_read_or_the_extra_is_named(monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    class_folders("photos", 3)
    heif.from_pillow(Image.new("RGB", (64, 64), (200, 30, 30))).save("photos/red/IMG_1.HEIC")
    assert ready(ImageFolder(root="photos", val_fraction=0)).info.sizes == {"train": 10}
    assert decode.decode("photos/red/IMG_1.HEIC", 3, (4, 4))[0, 0] == pytest.approx([200, 30, 30], abs=6)
    decode.require_heic.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "needs pillow_heif, from the 'data' extra" in refused(
        "check", "data=image_folder", "data.root=photos", "data.skip_damaged=true"
    )
