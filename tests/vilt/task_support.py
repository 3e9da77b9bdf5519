"""Tiny VQAv2, NLVR2 and Karpathy sets in their published layouts, tables of the same kinds, and jobs on them."""

import csv
import io
import json
from pathlib import Path

from tests.support.commands import cli
from tests.vilt.vilt_support import COLOURS, picture, tiny, title, write_csv

NAMES = list(COLOURS)
QUESTIONS = ["a red dish", "a fine dish of", "pie soup cake"]
PANELS = [
    ("yes/no", ["yes"] * 7 + ["no"] * 3),
    ("number", ["2"] * 4 + ["two"] * 2 + ["Two."] + ["3"] * 2 + ["none"]),
    ("other", ["t-shirt"] * 5 + ["a T shirt"] + ["dont know"] * 2 + ["don't know", "red"]),
    ("yes/no", ["no"] * 9 + ["Yes!"]),
    ("number", ["two"] * 10),
    ("other", ["red"] * 10),
    ("other", ["don't know"] * 6 + ["red"] * 2 + ["2", "the 2"]),
]


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def vqa(root=Path("vqa")):
    """The last question of val2014 has an answer that no other has."""
    parts = {"train2014": range(1, 9), "val2014": range(11, 16), "test2015": range(21, 23)}
    for part, images in parts.items():
        questions, annotations = [], []
        for image in images:
            picture(root / part / f"COCO_{part}_{image:012}.jpg", NAMES[image % 3], image)
            for number, text in enumerate(QUESTIONS):
                ids = {"image_id": image, "question_id": 1000 * image + number}
                kind, panel = PANELS[(3 * image + number) % len(PANELS)]
                if ids["question_id"] == 15002:
                    kind, panel = "other", ["unheard of"] * 10
                answers = [{"answer": answer, "answer_id": place} for place, answer in enumerate(panel, start=1)]
                questions.append(ids | {"question": text})
                annotations.append(ids | {"multiple_choice_answer": panel[0], "answer_type": kind, "answers": answers})
        for name in [part, "test-dev2015"] if part == "test2015" else [part]:
            (root / f"v2_OpenEnded_mscoco_{name}_questions.json").write_text(json.dumps({"questions": questions}))
        if part != "test2015":
            (root / f"v2_mscoco_{part}_annotations.json").write_text(json.dumps({"annotations": annotations[::-1]}))
    return root


def nlvr2(root=Path("nlvr2")):
    (root / "nlvr2/data").mkdir(parents=True, exist_ok=True)
    number = 0
    for part, sets in (("train", 6), ("dev", 5), ("test1", 2)):
        lines = []
        for group in range(sets):
            for pair in range(2):
                folder = f"images/train/{group % 3}" if part == "train" else part
                for side in range(2):
                    number += 1
                    picture(root / folder / f"{part}-{group}-{pair}-img{side}.png", NAMES[number * side % 3], number)
                for sentence in range(2):
                    row = {"identifier": f"{part}-{group}-{pair}-{sentence}", "sentence": title(NAMES[sentence], group)}
                    row |= {"label": str((group + pair * sentence) % 2 == 0), "validation": {"1": "True"}}
                    lines.append(json.dumps(row | ({"directory": group % 3} if part == "train" else {})))
        (root / "nlvr2/data" / f"{part}.json").write_text("\n".join(lines) + "\n")
    return root


def karpathy(root=Path("captions")):
    """Both files. An image has its first caption twice, and captions recur among the images."""
    (root / "karpathy").mkdir(parents=True, exist_ok=True)
    splits = ["train"] * 4 + ["restval"] * 2 + ["val"] * 13 + ["test"] * 3
    for name, folder in (("coco", "val2014"), ("flickr30k", "flickr30k-images")):
        images = []
        for number, split in enumerate(splits):
            picture(root / folder / f"{number}.jpg", NAMES[number % 3], number)
            texts = [title(NAMES[number % 3], number // 3), f"{'fine ' * (number % 7)}{NAMES[number % 2][:-4]} dish"]
            sentences = [{"raw": text, "tokens": text.split()} for text in (*texts, texts[0])]
            place = {"filepath": folder} if name == "coco" else {}
            images.append({"filename": f"{number}.jpg", "split": split, "sentences": sentences, **place})
        (root / "karpathy" / f"dataset_{name}.json").write_text(json.dumps({"images": images}))
    return root


def table(kind, path=Path("own/all.csv")):
    rows = {
        "vilt_vqa": [("image", "question", "answer")],
        "vilt_nlvr2": [("left_image", "right_image", "sentence", "label")],
        "vilt_irtr_coco": [("image", "text")],
    }[kind]
    for number in range(12):
        name = NAMES[number % 3]
        picture(path.parent / f"{number}.png", name, number)
        for variant in range(2):
            text = title(name, number + variant)
            cells = {
                "vilt_vqa": (text, name.split("_")[variant]),
                "vilt_nlvr2": (f"{(number + 1 + 2 * variant) % 12}.png", text, ("different", "same")[variant]),
                "vilt_irtr_coco": (text,),
            }
            rows.append((f"{number}.png", *cells[kind]))
    write_csv(path, rows)
    return path


_PUBLISHED = {
    "vilt_vqa": lambda: [f"data.root={vqa()}", "data.min_answer_count=2"],
    "vilt_nlvr2": lambda: [f"data.root={nlvr2()}"],
    "vilt_irtr_coco": lambda: [f"data.root={karpathy()}", "data.false_captions=3"],
    "vilt_irtr_f30k": lambda: [f"data.root={karpathy()}", "data.false_captions=3"],
}
RECIPES = list(_PUBLISHED)[:3]


def job(hub, recipe, data=None):
    """The recipe on its published layout, unless `data` has other overrides."""
    return [f"+recipe={recipe}", *(_PUBLISHED[recipe]() if data is None else data), *tiny(hub, prompts=False)]


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", *arguments).out)))


def scores(*arguments):
    return json.loads(cli("eval", *arguments, "--json").out)
