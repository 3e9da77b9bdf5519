"""Tiny models in the hub's layout, and tiny data sets in the published ones."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from trainctl.core.info import DataInfo

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS += ["red", "green", "blue", "pie", "soup", "cake", "a", "fine", "dish", "of"]
SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
IMAGES = {"image_size": 64, "patch_size": 16}
COLOURS = {"red_pie": (220, 30, 30), "green_soup": (30, 220, 30), "blue_cake": (30, 30, 220)}
SIZES = [(40, 40), (64, 32), (30, 66)]


def stir(model):
    """Fresh models have zeros and ones in many places, behind which a mistake could hide."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def save_hub(folder, layers=SHAPE["num_hidden_layers"]):
    import transformers

    torch.manual_seed(0)
    words = {"vocab_size": len(WORDS)}
    shape = SHAPE | {"num_hidden_layers": layers}
    stir(
        transformers.ViltForMaskedLM(transformers.ViltConfig(**shape, **IMAGES, **words, tie_word_embeddings=False))
    ).save_pretrained(folder / "vilt")
    stir(transformers.ViTForImageClassification(transformers.ViTConfig(**shape, **IMAGES))).save_pretrained(
        folder / "vit"
    )
    stir(transformers.BertForMaskedLM(transformers.BertConfig(**shape, **words))).save_pretrained(folder / "bert")
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder / "bert")


def info(max_length=40):
    tokenizer = {"vocab_size": len(WORDS)}
    return DataInfo(
        preprocessing={"type": "image_text", "tokenizer": tokenizer, "max_length": max_length, "channels": 3}
    )


def inputs(lengths=(7, 2, 4), sizes=((64, 96), (96, 32), (48, 48))):
    """Texts and images of several sizes, with noise where the padding is."""
    generator = torch.Generator().manual_seed(1)
    pixel_mask = torch.zeros(len(sizes), *np.max(sizes, 0), dtype=torch.int64)
    for row, (height, width) in zip(pixel_mask, sizes, strict=True):
        row[:height, :width] = 1
    return {
        "input_ids": torch.randint(len(WORDS), (len(lengths), max(lengths)), generator=generator),
        "attention_mask": (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long(),
        "pixel_values": torch.randn(len(sizes), 3, *pixel_mask.shape[1:], generator=generator),
        "pixel_mask": pixel_mask,
    }


def tiny(hub, prompts=True):
    """Overrides that shrink any of the recipes."""
    return [
        f"model.pretrained={hub / 'vilt'}",
        *(["model.prompt_layers=2", "model.prompt_length=6"] if prompts else []),
        *(f"data.tokenizer={hub / 'bert'}", "data.image_size=64", "batch_size=8", "max_duration=2ep"),
        *("eval_interval=1ep", "log_interval=1ba", "accelerator=cpu", "loader.num_workers=0"),
    ]


def picture(path, name, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(number).integers(-30, 30, (*SIZES[number % 3], 3))
    Image.fromarray((noise + COLOURS[name]).astype(np.uint8)).save(path)


def title(name, number):
    return f"{'a fine dish of ' * (number % 3)}{name.replace('_', ' ')}"


def write_csv(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def food(root=Path("food")):
    for split, numbers in (("train", range(8)), ("test", range(8, 12))):
        rows = [(f"{name}_{number}.jpg", title(name, number), name) for name in COLOURS for number in numbers]
        write_csv(root / "texts" / f"{split}_titles.csv", rows)
        for number, (file, _, name) in enumerate(rows):
            picture(root / "images" / split / name / file, name, number)
    return root


def films(root=Path("films")):
    genres = {"red_pie": ["Drama", "News"], "green_soup": ["Film-Noir", "Comedy"], "blue_cake": ["Drama", "Comedy"]}
    ids = [f"{number:07}" for number in range(24)]
    for number, film in enumerate(ids):
        name = list(COLOURS)[number % 3]
        picture(root / "images" / f"{film}.jpeg", name, number // 3)
        (root / "labels").mkdir(exist_ok=True)
        plots = [title(name, plot) for plot in range(1 + number % 2)]
        (root / "labels" / f"{film}.json").write_text(json.dumps({"plot": plots, "genres": genres[name], "year": 1}))
    (root / "split.json").write_text(json.dumps({"train": ids[:12], "dev": ids[12:18], "test": ids[18:]}))
    return root


def memes(root=Path("memes"), tables=""):
    (root / tables).mkdir(parents=True, exist_ok=True)
    for split, numbers in (("train", range(20)), ("dev", range(20, 30)), ("test", range(30, 34))):
        lines = []
        for number in numbers:
            name = list(COLOURS)[number % 2]
            picture(root / "img" / f"{number:05}.png", name, number)
            row = {"id": number, "img": f"img/{number:05}.png", "text": title(name, number)}
            lines.append(json.dumps(row | ({} if split == "test" else {"label": number % 2})))
        (root / tables / f"{split}.jsonl").write_text("\n".join(lines))
    return root


def pairs(table=Path("pairs/all.csv"), count=27, labels=False):
    rows = [("image", "text", "label")]
    for number in range(count):
        name = list(COLOURS)[number % 3]
        picture(table.parent / f"{number}.png", name, number // 3)
        rows.append((f"{number}.png", title(name, number // 3), name))
    write_csv(table, [row[: 2 + labels] for row in rows])
    return table
