"""The parts of a folder for `transformers` or peft that `save_pretrained` does not write."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from trainctl.core.info import DataInfo
from trainctl.inference.model import TrainedModel
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require
from trainctl.utils.messages import log

ADAPTER_FILE = "adapter_model.safetensors"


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


def cast_weights(model: Any, info: DataInfo, dtype: str | None) -> None:
    """Give the weights `dtype`. By default a model that writes text gets the one that it was published in."""
    architecture = info.architecture or {}
    published = architecture.get("dtype") if "generation_config" in architecture else None
    dtype = dtype or published or "float32"
    if dtype == "float32":
        return
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = round_stochastically(parameter.data.cpu(), getattr(torch, dtype), generator)
    log.info(f"The weights are rounded to {dtype}. --dtype float32 keeps them exactly as they were trained.")


def round_stochastically(values: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Round each value to one of its two neighbours in `dtype`, so that its expectation is the value.

    Fine-tuning moves most weights by less than a step of bfloat16. Rounding to the nearest would put those back.
    """
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
    chance = error / (other.float() - nearest)
    return torch.where(torch.rand(values.shape, generator=generator) < chance, other, nearest)


def require_adapters_only(trained: TrainedModel, checkpoint: Checkpoint) -> None:
    """Refuse a model that its base and its adapters do not make up."""
    if not hasattr(trained.model, "peft_config"):
        raise InputError("--format peft needs a run with model.lora.rank. Use --format hf.")
    frozen = {name for name, parameter in trained.model.named_parameters() if not parameter.requires_grad}
    if trained.surgery or frozen - checkpoint.progress["base"].keys():
        raise InputError(
            "This run's base model is not the published one, so its adapters are not enough. Use --format hf."
        )


def save_adapters(trained: TrainedModel, folder: Path) -> dict[str, torch.Tensor]:
    """Write the adapters and their config as `PeftModel.save_pretrained` does, and return the tensors."""
    from safetensors.torch import save_file

    peft = require("peft", "finetune")
    model: Any = trained.model
    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path = (trained.info.architecture or {}).get("source")
    config.inference_mode = True
    if not model.can_generate():
        raise InputError("--format peft is for language models, and this one has a new head. Use --format hf.")
    config.task_type = "CAUSAL_LM"
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {f"base_model.model.{name}": value.detach().clone().contiguous() for name, value in state.items()}
    save_file(weights, folder / ADAPTER_FILE, metadata={"format": "pt"})
    config.save_pretrained(folder)
    return weights


def save_generation_config(info: DataInfo, folder: Path) -> None:
    """Write the starting model's sampling settings, with every token at which `predict` stops."""
    settings = dict((info.architecture or {}).get("generation_config") or {})
    if not settings:
        return
    tokenizer = info.preprocessing.get("tokenizer", {})
    own_stops = settings.get("eos_token_id")
    stops = [token for token in (own_stops if isinstance(own_stops, list) else [own_stops]) if token is not None]
    if missing := [token for token in tokenizer.get("stop_ids", ()) if token not in stops]:
        settings["eos_token_id"] = stops + missing
    if tokenizer.get("chat_template"):
        settings.setdefault("do_sample", False)  # as in `predict`. Where it is not said, `pipeline` samples
        settings.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def save_tokenizer(info: DataInfo, folder: Path) -> None:
    """Write the tokenizer stored in the checkpoint, if any, so that `AutoTokenizer` and `pipeline` open the folder."""
    preprocessing = info.preprocessing
    architecture = info.architecture or {}
    description = preprocessing.get("tokenizer", {})
    if "definition" not in description:
        return
    backend = require("tokenizers", "finetune").Tokenizer.from_str(description["definition"])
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
    transformers = require("transformers", "finetune")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=input_names, **options)
    tokenizer.save_pretrained(folder)
