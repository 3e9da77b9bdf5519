"""What goes into a Hugging Face folder beside the weights."""

import json
from pathlib import Path
from typing import Any

from trainctl.core.info import DataInfo
from trainctl.inference.model import TrainedModel
from trainctl.utils.extras import require


def name_outputs(trained: TrainedModel, model: Any) -> None:
    """Unless its config says what the outputs are, `pipeline` puts a softmax or a sigmoid on any of them."""
    outputs = trained.task.output_spec()
    if outputs.problem_type is None or not hasattr(getattr(model, "config", None), "num_labels"):
        return
    model.config.problem_type = outputs.problem_type
    names = outputs.names
    if names and len(names) == model.config.num_labels:
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}


def save_generation_config(info: DataInfo, folder: Path) -> None:
    """The starting model's stop tokens and sampling settings, which a model that is built from its config lacks."""
    if settings := (info.architecture or {}).get("generation_config"):
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def save_tokenizer(info: DataInfo, folder: Path) -> None:
    """The tokenizer that travelled in the checkpoint, so that `AutoTokenizer` and `pipeline` open the folder."""
    preprocessing, kept = info.preprocessing, info.architecture or {}
    description = preprocessing.get("tokenizer", {})
    if "definition" not in description:
        return
    backend = require("tokenizers", "hf").Tokenizer.from_str(description["definition"])
    ids = {"pad_token": description["pad_id"], "eos_token": description.get("end_id")}
    options: dict[str, Any] = {name: backend.id_to_token(at) for name, at in ids.items() if at is not None}
    options |= {name: token for name, token in kept.get("special_tokens", {}).items() if name.endswith("_token")}
    options["chat_template"] = kept.get("chat_template")
    if "pairs" not in preprocessing:  # a classifier's texts were cut to this length in training
        options["model_max_length"] = preprocessing["max_length"]
    names = ["input_ids", "attention_mask"]
    if preprocessing.get("segments"):
        names.insert(1, "token_type_ids")
    library = require("transformers", "hf")
    library.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **options).save_pretrained(
        folder
    )
