"""Hugging Face models. They stay the library's own classes, so their weights keep the library's names."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt, absolute
from trainctl.models.added_tokens import add_rows, find_added_tokens
from trainctl.models.hf_images import IMAGE_CLASSIFIER, fit_to_images, guard_image_size, takes_only_images
from trainctl.models.hub import hub_errors, loading_in_this_thread, transformers
from trainctl.models.lora import LoRA, add_adapters
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log
from trainctl.utils.text import plural

_OPTIONS_FROM_DATA = {"num_labels", "id2label", "label2id", "problem_type", "pad_token_id"}

_NO_ADAPTERS = LoRA()


def hf_classifier(
    name: str,
    num_classes: PositiveInt,
    pretrained: bool = True,
    options: dict[str, Any] | None = None,
    lora: LoRA | None = _NO_ADAPTERS,
    data_info: Any = None,
) -> nn.Module:
    """Build a Hugging Face text or image encoder with a new classification head.

    Args:
        name: A model on the hub, or a folder written by `save_pretrained`. Unless `pretrained`, it may be just a model
            type, such as `bert`.
        num_classes: The number of outputs.
        pretrained: Load the published weights. False starts from random ones.
        options: Changes to the model's own config.
        lora: Train low-rank adapters and the head, and save only those.
        data_info: The data's `DataInfo`, which trainctl supplies.

    Returns:
        A model that maps (batch, length) `input_ids`, or images, to an output with (batch, num_classes) `logits`.
    """
    ignored = sorted(_OPTIONS_FROM_DATA & set(options or ()))
    if ignored and not data_info.architecture:
        raise InputError(f"'model.options.{ignored[0]}' would do nothing, since it follows from the data and the task.")
    if takes_only_images(data_info):
        config = _stored_config(data_info) or _named_config(name, pretrained, options, {})
        if not data_info.architecture:
            fit_to_images(config, name, pretrained, data_info)
        config.num_labels = num_classes
        model = _build_model(IMAGE_CLASSIFIER, config, name, pretrained, lora, data_info)
        guard_image_size(model)
        return model
    config = _build_config(name, pretrained, options, data_info)
    config.num_labels = num_classes
    config.pad_token_id = data_info.preprocessing["tokenizer"]["pad_id"]  # a decoder finds a text's last token by it
    limit = getattr(config, "max_position_embeddings", None)
    longest = data_info.preprocessing["max_length"]
    if limit and 0 < limit < longest:
        raise InputError(f"'data.max_length' is {longest}, but '{name}' has only {limit} positions.")
    return _build_model("AutoModelForSequenceClassification", config, name, pretrained, lora, data_info)


def hf_causal_lm(
    name: str,
    pretrained: bool = True,
    options: dict[str, Any] | None = None,
    lora: LoRA | None = _NO_ADAPTERS,
    data_info: Any = None,
) -> nn.Module:
    """Build a Hugging Face model that predicts the next token.

    Args:
        name: A model on the hub, or a folder written by `save_pretrained`. Unless `pretrained`, it may be just a model
            type, such as `llama`.
        pretrained: Load the published weights. False starts from random ones.
        options: Changes to the model's own config.
        lora: Train low-rank adapters, and save only those.
        data_info: The data's `DataInfo`, which trainctl supplies.

    Returns:
        A model that maps (batch, length) `input_ids` to an output with (batch, length, vocab_size) `logits`.
    """
    config = _build_config(name, pretrained, options, data_info)
    return _build_model("AutoModelForCausalLM", config, name, pretrained, lora, data_info)


def _build_config(name: str, pretrained: bool, options: dict[str, Any] | None, info: DataInfo) -> Any:
    """Return a text model's config: the checkpoint's if there is one, else that of `name` with `options` applied."""
    vocab_size = info.extra.get("vocab_size")
    tokenizer = info.preprocessing.get("tokenizer", {})
    if stored := _stored_config(info):
        return stored
    if vocab_size is None:
        raise InputError(f"'{name}' is a text model, and the data has no tokens. Use data=text_table or text_corpus.")
    if pretrained and "definition" not in tokenizer:
        raise InputError(f"'{name}' knows only its own tokens. Set data.tokenizer={name}.")
    special = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": tokenizer.get("end_id")}
    config = _named_config(name, pretrained, options, {} if pretrained else special | {"vocab_size": vocab_size})
    if not hasattr(config.get_text_config(), "vocab_size"):
        raise InputError(f"The data is text, and '{name}' is no text model.")
    if not pretrained and config.vocab_size < vocab_size:  # a pretrained model gets rows for added tokens
        raise InputError(f"'data.tokenizer' has {vocab_size:,} tokens, but '{name}' knows only {config.vocab_size:,}.")
    return config


def _stored_config(info: DataInfo) -> Any:
    """Return the config in a checkpoint, which is about to supply the weights too, or None for a new run."""
    if not info.architecture:
        return None
    stored = info.architecture["config"]
    return transformers().CONFIG_MAPPING[stored["model_type"]].from_dict(stored)


def _named_config(name: str, pretrained: bool, options: dict[str, Any] | None, defaults: dict[str, Any]) -> Any:
    """Return the config of `name`, with those `defaults` that it has a key for, and then with `options`."""
    library = transformers()
    is_model_type = not pretrained and name in library.CONFIG_MAPPING and not Path(name).is_dir()
    with hub_errors(name):
        if is_model_type:
            config = library.CONFIG_MAPPING[name]()
        else:
            config = library.AutoConfig.from_pretrained(_source(name), trust_remote_code=False)
    for key, value in (options or {}).items():
        if key in ("dtype", "torch_dtype") and value not in (None, "float32"):
            raise InputError(
                f"'model.options.{key}' would do nothing: the weights that train are kept in float32. To compute in "
                "16 bits, set precision=amp_bf16. To hold a frozen base in them, set model.lora.base=bf16."
            )
        if isinstance(getattr(config, key, None), bool) and isinstance(value, str):
            raise InputError(f"'model.options.{key}' must be true or false, not '{value}'.")
        if not hasattr(config, key):
            hint = suggest(key, config.to_dict(), "model.options.")
            raise InputError(f"Unknown key 'model.options.{key}' for a {config.model_type} model. {hint}")
    overrides = {key: value for key, value in defaults.items() if hasattr(config, key)} | dict(options or {})
    with hub_errors(name):
        if is_model_type:
            # Build it again, so that what it derives from the options, such as the size of a head, follows them.
            config = type(config)(**overrides)
        config.update(overrides)
    return config


def _build_model(auto: str, config: Any, name: str, pretrained: bool, lora: LoRA | None, info: DataInfo) -> nn.Module:
    """Build the model with the `transformers` auto class named `auto`, and note what a checkpoint must keep."""
    stored = info.architecture
    auto_class = getattr(transformers(), auto)
    adapters = lora if lora and lora.rank else None
    if type(config) not in auto_class._model_mapping:
        raise InputError(f"'model.name': transformers has no {auto} for a {config.model_type} model.")
    if adapters and not pretrained:
        raise InputError("'model.lora' adapts a pretrained model, but model.pretrained is false.")
    source = stored["source"] if stored else _source(name)
    new: set[str] = set()
    kept = dict(stored or _starting_facts(source, pretrained, info))
    added_tokens = kept.get("added_tokens", [])
    # An adapter-only checkpoint has none of the base model's weights.
    if pretrained and (adapters or not stored):
        if added_tokens:
            rows = max(config.vocab_size, info.extra.get("vocab_size", 0))
            config.vocab_size = kept["source_rows"]
        # The weights that train are fp32, and `precision` says what the forward and backward passes use.
        dtype = "bfloat16" if adapters and adapters.base != "fp32" else "float32"
        model, new = _load(auto_class, source, config, dtype)
        if added_tokens:
            add_rows(model, added_tokens, rows)
            config.vocab_size = model.config.vocab_size
    else:
        with hub_errors(name):
            model = auto_class.from_config(config, dtype="float32", trust_remote_code=False)
    if adapters:
        add_adapters(model, adapters, new, added_tokens)
    described = json.loads(config.to_json_string(use_diff=False))
    model.architecture = (kept if stored else kept | _for_export(model, info)) | {"source": source, "config": described}
    return model


def _starting_facts(source: str, pretrained: bool, info: DataInfo) -> dict[str, Any]:
    """Return the `dtype` of a pretrained model's files, and any `added_tokens` with its own number of `source_rows`."""
    if not pretrained:
        return {}
    with hub_errors(source):
        published = transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
    facts: dict[str, Any] = {"dtype": str(published.dtype or "float32").removeprefix("torch.")}
    if takes_only_images(info):
        return facts
    rows = published.get_text_config().vocab_size
    if added_tokens := find_added_tokens(source, rows, info.preprocessing["tokenizer"]):
        facts |= {"added_tokens": added_tokens, "source_rows": rows}
        log.info(f"{plural(len(added_tokens), 'added token')}: their embeddings are new, and are trained.")
    return facts


def _for_export(model: Any, info: DataInfo) -> dict[str, Any]:
    """Return what only an exported folder needs: special tokens, a chat template and the generation config."""
    kept: dict[str, Any] = {}
    if model.can_generate():
        kept["generation_config"] = json.loads(model.generation_config.to_json_string())
    description = info.preprocessing.get("tokenizer", {})
    if description.get("chat_template"):  # the one that training uses
        kept |= {key: description[key] for key in ("special_tokens", "chat_template")}
    elif name := description.get("name"):
        with hub_errors(name):
            tokenizer = transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        kept["special_tokens"] = tokenizer.special_tokens_map
        kept["chat_template"] = tokenizer.chat_template
    return kept


def _load(auto_class: Any, source: str, config: Any, dtype: str) -> tuple[Any, set[str]]:
    """Load pretrained weights. Return the model, and the names of the weights that had to be newly initialised."""
    with hub_errors(source), loading_in_this_thread():
        model, report = auto_class.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    resized = {entry[0] for entry in report["mismatched_keys"]}
    new = set(report["missing_keys"]) | resized
    prefix = f"{model.base_model_prefix}."
    if missing := sorted(key for key in new if key.startswith(prefix) and ".pooler." not in key):
        raise InputError(
            f"'{source}' has no weights that fit {abridge(missing, 3)}. Do 'model.options' change its shape?"
        )
    if new:
        log.info(f"New in {source}: {abridge(sorted({key.rpartition('.')[0] for key in new}))}.")
    return model, new


def _source(name: str) -> str:
    """Return the absolute path if `name` is a folder, else the hub name as it is."""
    return str(absolute(name)) if absolute(name).is_dir() else name
