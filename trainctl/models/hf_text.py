"""Hugging Face text models. They stay the library's own classes, so their weights keep the library's names."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt, absolute
from trainctl.models.hub import hub_errors, transformers
from trainctl.models.lora import LoRA, add_adapters
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log

_FROM_THE_DATA = {"num_labels", "id2label", "label2id", "problem_type", "pad_token_id"}


def hf_classifier(
    name: str,
    num_classes: PositiveInt,
    pretrained: bool = True,
    options: dict[str, Any] | None = None,
    lora: LoRA | None = None,
    data_info: Any = None,
) -> nn.Module:
    """An encoder with a new head."""
    if not data_info.architecture and (taken := sorted(_FROM_THE_DATA & set(options or ()))):
        raise InputError(f"'model.options.{taken[0]}' would do nothing, since it follows from the data and the task.")
    config = _config(name, pretrained, options, data_info)
    config.num_labels = num_classes
    config.pad_token_id = data_info.preprocessing["tokenizer"]["pad_id"]  # a decoder finds a text's last token by it
    limit, longest = getattr(config, "max_position_embeddings", None), data_info.preprocessing["max_length"]
    if limit and 0 < limit < longest:
        raise InputError(f"'data.max_length' is {longest}, but '{name}' has only {limit} positions.")
    return _model("AutoModelForSequenceClassification", config, name, pretrained, lora, data_info)


def hf_causal_lm(
    name: str,
    pretrained: bool = True,
    options: dict[str, Any] | None = None,
    lora: LoRA | None = None,
    data_info: Any = None,
) -> nn.Module:
    """A model that predicts the next token. Unless `pretrained`, `name` may be just a kind, such as `llama`."""
    config = _config(name, pretrained, options, data_info)
    return _model("AutoModelForCausalLM", config, name, pretrained, lora, data_info)


def _config(name: str, pretrained: bool, options: dict[str, Any] | None, info: DataInfo) -> Any:
    library, vocab_size, tokenizer = (
        transformers(),
        info.extra.get("vocab_size"),
        info.preprocessing.get("tokenizer", {}),
    )
    if stored := info.architecture:  # from a checkpoint, which is about to supply the weights too
        return library.CONFIG_MAPPING[stored["config"]["model_type"]].from_dict(stored["config"])
    if vocab_size is None:
        raise InputError(f"'{name}' is a text model, and the data has no tokens. Use data=text_table or text_corpus.")
    if pretrained and "definition" not in tokenizer:
        raise InputError(f"'{name}' knows only its own tokens. Set data.tokenizer={name}.")
    kind_only = not pretrained and name in library.CONFIG_MAPPING and not Path(name).is_dir()
    with hub_errors(name):
        config = (
            library.CONFIG_MAPPING[name]()
            if kind_only
            else library.AutoConfig.from_pretrained(_source(name), trust_remote_code=False)
        )
    for key, value in (options or {}).items():
        if key in ("dtype", "torch_dtype") and value not in (None, "float32"):
            raise InputError(
                f"'model.options.{key}' would do nothing: the weights that train are kept in float32. To compute in "
                "16 bits, set precision=amp_bf16."
            )
        if isinstance(getattr(config, key, None), bool) and isinstance(value, str):
            raise InputError(f"'model.options.{key}' must be true or false, not '{value}'.")
        if not hasattr(config, key):
            hint = suggest(key, config.to_dict(), "model.options.")
            raise InputError(f"Unknown key 'model.options.{key}' for a {config.model_type} model. {hint}")
    given = dict(options or {})
    if not pretrained:
        given.setdefault("vocab_size", vocab_size)
        special = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": tokenizer.get("end_id")}
        given = {key: value for key, value in special.items() if hasattr(config, key)} | given
    with hub_errors(name):
        # A kind is built anew, so that what it derives from the options, such as the size of a head, follows them.
        config = type(config)(**given) if kind_only else config
        config.update(given)
    if config.vocab_size < vocab_size:
        raise InputError(f"'data.tokenizer' has {vocab_size:,} tokens, but '{name}' knows only {config.vocab_size:,}.")
    return config


def _model(auto: str, config: Any, name: str, pretrained: bool, lora: LoRA | None, info: DataInfo) -> nn.Module:
    stored = info.architecture
    maker, adapters = getattr(transformers(), auto), lora if lora and lora.rank else None
    if type(config) not in maker._model_mapping:
        raise InputError(f"'model.name': transformers has no {auto} for a {config.model_type} model.")
    if adapters and not pretrained:
        raise InputError("'model.lora' adapts a pretrained model, but model.pretrained is false.")
    source, new = stored["source"] if stored else _source(name), set[str]()
    # An adapter-only checkpoint has none of the base model's weights.
    if pretrained and (adapters or not stored):
        model, new = _load(maker, source, config)
    else:
        with hub_errors(name):
            model = maker.from_config(config, dtype="float32", trust_remote_code=False)
    if adapters:
        add_adapters(model, adapters, new)
    described = json.loads(config.to_json_string(use_diff=False))
    model.architecture = (stored or _for_export(model, info)) | {"source": source, "config": described}
    return model


def _for_export(model: Any, info: DataInfo) -> dict[str, Any]:
    """What training does not use but an exported folder needs: special tokens, a chat template, how to generate."""
    kept: dict[str, Any] = {}
    if model.can_generate():
        kept["generation_config"] = json.loads(model.generation_config.to_json_string())
    if name := info.preprocessing.get("tokenizer", {}).get("name"):
        with hub_errors(name):
            tokenizer = transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        kept["special_tokens"] = tokenizer.special_tokens_map
        kept["chat_template"] = tokenizer.chat_template
    return kept


def _load(maker: Any, source: str, config: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that had to be made new."""
    with hub_errors(source):
        model, report = maker.from_pretrained(
            source,
            config=config,
            dtype="float32",  # the master weights; `precision` says what the passes compute in
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    resized = {entry[0] for entry in report["mismatched_keys"]}
    new, prefix = set(report["missing_keys"]) | resized, f"{model.base_model_prefix}."
    if inner := sorted(key for key in new if key.startswith(prefix) and ".pooler." not in key):
        raise InputError(
            f"'{source}' has no weights that fit {abridge(inner, 3)}. Do 'model.options' change its shape?"
        )
    if new:
        log.info(f"New in {source}: {abridge(sorted({key.rpartition('.')[0] for key in new}))}.")
    return model, new


def _source(name: str) -> str:
    return str(absolute(name)) if absolute(name).is_dir() else name
