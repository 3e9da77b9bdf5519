"""The parts of a Hugging Face folder other than the weights."""

import json
from pathlib import Path
from typing import Any

from trainctl.core.info import DataInfo
from trainctl.inference.model import TrainedModel
from trainctl.utils.extras import require


def name_outputs(trained: TrainedModel, model: Any) -> None:
    """Set the problem type and the label names in the model's config.

    Without a problem type, `pipeline` applies a softmax or a sigmoid to any output.
    """
    outputs = trained.task.output_spec()
    if outputs.problem_type is None or not hasattr(getattr(model, "config", None), "num_labels"):
        return
    model.config.problem_type = outputs.problem_type
    names = outputs.names
    if names and len(names) == model.config.num_labels:
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}


def save_generation_config(info: DataInfo, folder: Path) -> None:
    """Write the starting model's stop tokens and sampling settings, which a model built from its config lacks."""
    if settings := (info.architecture or {}).get("generation_config"):
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def save_tokenizer(info: DataInfo, folder: Path) -> None:
    """Write the tokenizer stored in the checkpoint, if any, so that `AutoTokenizer` and `pipeline` open the folder."""
    preprocessing = info.preprocessing
    architecture = info.architecture or {}
    description = preprocessing.get("tokenizer", {})
    if "definition" not in description:
        return
    backend = require("tokenizers", "hf").Tokenizer.from_str(description["definition"])
    token_ids = {"pad_token": description["pad_id"], "eos_token": description.get("end_id")}
    options: dict[str, Any] = {}
    for name, token_id in token_ids.items():
        if token_id is not None:
            options[name] = backend.id_to_token(token_id)
    for name, token in architecture.get("special_tokens", {}).items():
        if name.endswith("_token"):
            options[name] = token
    options["chat_template"] = architecture.get("chat_template")
    if "pairs" not in preprocessing:  # a classifier's texts were cut to this length in training
        options["model_max_length"] = preprocessing["max_length"]
    input_names = ["input_ids", "attention_mask"]
    if preprocessing.get("segments"):
        input_names.insert(1, "token_type_ids")
    transformers = require("transformers", "hf")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=input_names, **options)
    tokenizer.save_pretrained(folder)
