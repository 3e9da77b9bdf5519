"""Overrides that run any bundled recipe in seconds, on files made in the current folder.

They go by the options that the recipe chooses, so a new recipe needs nothing here unless it brings a new kind of data
or a new pretrained model.
"""

from importlib.util import find_spec
from pathlib import Path
from unittest import SkipTest

import numpy as np
import yaml

from tests.chat import support as chat_support
from tests.data.making import class_folders
from tests.tabular.samples import customers
from tests.text.text_support import LABELS, TEXT, save_text_hub
from tests.vilt import task_support, vilt_support
from tests.vision import making

FOLDER = Path(__file__).parents[2] / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.yaml"))


def tiny(recipe):
    defaults = yaml.safe_load((FOLDER / f"{recipe}.yaml").read_text())["defaults"]
    chosen = {key.rpartition("/")[2]: value for entry in defaults for key, value in entry.items()}
    assert chosen["data"] in _DATA, f"add a stand-in for data={chosen['data']} to {__name__}"
    model = _MODELS[chosen["model"]]() if chosen["model"] in _MODELS else []
    if recipe.startswith("imagenet_"):
        model = ["model=resnet20", "model.depth=8", "data.image_size=20", "data.train_image_size=16"]
    if chosen["model"] == "vilt" and recipe != "vilt_pretrain":
        model += ["model.prompt_layers=2"]
    return [f"+recipe={recipe}", *model, *_DATA[chosen["data"]](), "batch_size=4"]


def _require(library, extra="finetune"):
    if not find_spec(library):
        raise SkipTest(f"needs {library}, from the {extra} extra")


def _cifar10():
    rng = np.random.default_rng(0)
    Path("cifar").mkdir(exist_ok=True)
    Path("cifar/batches.meta.txt").write_text("\n".join("abcdefghij"))
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        np.column_stack([np.arange(8), rng.integers(256, size=(8, 3072))]).astype(np.uint8).tofile(f"cifar/{name}.bin")
    return ["data.root=cifar"]


def _written(name, text):
    Path(name).write_text(text)
    return f"data.train={name}"


def _photos():
    class_folders(Path("photos"))
    return ["data.root=photos"]


def _table():
    customers(count=40)
    return ["data.train=customers.csv", "data.label_column=left", "model.frequency_scale=1"]


def _text_model(name):
    _require("transformers")
    save_text_hub(Path("hub"))
    return [f"model.name=hub/{name}"]


def _chat(name):
    _require("transformers")
    chat_support.save_model(Path("hub/chat"))
    chat_support.write_files()
    return [f"data.train={name}", "model.name=hub/chat", "task.generation.max_new_tokens=4"]


def _timm():
    _require("timm")
    return ["model.pretrained=false"]


def _vision():
    for library in making.LIBRARIES:
        _require(library, "vision")
    return making.TINY_MODEL


def _vilt():
    _require("transformers")
    vilt_support.save_hub(Path("hub"), layers=2)
    return ["model.pretrained=hub/vilt", "data.tokenizer=hub/bert", "data.image_size=64"]


_DATA = {
    "captions": lambda: [f"data.root={task_support.karpathy()}", "data.false_captions=3"],
    "box_folder": lambda: [f"data.root={making.yolo(splits=making.FEW)}"],
    "cifar10": _cifar10,
    "dialogues": lambda: _chat("chats.jsonl"),
    "fashion_mnist": lambda: ["data=fashion_sample", "debug.limit_val_batches=2"],
    "fashion_sample": lambda: ["debug.limit_val_batches=2"],
    "hateful_memes": lambda: [f"data.root={vilt_support.memes()}"],
    "image_folder": _photos,
    "image_pairs": lambda: [f"data.root={task_support.nlvr2()}"],
    "image_text_table": lambda: [f"data.train={vilt_support.pairs()}"],
    "mask_folder": lambda: [f"data.root={making.paired()}"],
    "mmimdb": lambda: [f"data.root={vilt_support.films()}"],
    "preferences": lambda: _chat("preferences.jsonl"),
    "questions": lambda: [f"data.root={task_support.vqa()}", "data.min_answer_count=2"],
    "table": _table,
    "text_corpus": lambda: [_written("text.txt", TEXT * 4), "data.sequence_length=16", "data.eval_context=0"],
    "text_table": lambda: [_written("labels.csv", LABELS), "data.max_length=32"],
    "upmc_food101": lambda: [f"data.root={vilt_support.food()}"],
}
_MODELS = {
    "hf_causal_lm": lambda: _text_model("gpt"),
    "hf_classifier": lambda: _text_model("bert"),
    "smp": _vision,
    "timm": _timm,
    "timm_detector": lambda: [*_vision(), "model.channels=32"],
    "vilt": _vilt,
    "vilt_question_answering": _vilt,
    "vilt_retrieval": _vilt,
    "vilt_visual_reasoning": _vilt,
}
