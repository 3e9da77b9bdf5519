"""The tokenizer of a language model: what starts a text, what stops one, and how a dialogue is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.data.text.chat_template import DEFAULT_TEMPLATE, ChatTemplate
from trainctl.data.text.tokenizer import describe_tokenizer, load_tokenizer
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require


def lm_tokenizer(
    name: str, chat: bool, template_file: Path | str | None = None, added_tokens: Sequence[str] = ()
) -> dict[str, Any]:
    """Describe a tokenizer as `pretrained_tokenizer` does, and add what a language model needs.

    That is `start_ids`, which begin a text, `stop_ids`, `special_tokens`, and `chat_template`, which may be None.

    Args:
        name: The tokenizer's name or folder.
        chat: Whether it must have a template. If it has none of its own, it gets `DEFAULT_TEMPLATE`.
        template_file: A Jinja file to use in place of its own template.
        added_tokens: Texts that become one token each.
    """
    loaded = load_tokenizer(name)
    loaded.add_tokens(list(added_tokens))
    description = describe_tokenizer(name, loaded)
    probe = loaded.backend_tokenizer.encode("a")
    start_ids = probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
    special_tokens = {key: token for key, token in loaded.special_tokens_map.items() if key.endswith("_token")}
    template = _read_template(Path(template_file)) if template_file else loaded.chat_template
    if chat and not template:
        starts_with_bos = start_ids == [loaded.bos_token_id]
        template = ("{{ bos_token }}" if starts_with_bos else "") + DEFAULT_TEMPLATE
    stop_ids = [token for token in (description["end_id"], *_generation_stops(name)) if token is not None]
    return description | {
        "start_ids": start_ids,
        "stop_ids": list(dict.fromkeys(stop_ids)),
        "special_tokens": special_tokens,
        "chat_template": template,
    }


def with_end_of_turn(description: dict[str, Any]) -> dict[str, Any]:
    """Add the token that ends a turn in the chat template to the `stop_ids`. A base model may not have it there."""
    end_of_turn = backend_of(description).token_to_id(ChatTemplate(description).end_of_turn)
    return description | {"stop_ids": list(dict.fromkeys([*description["stop_ids"], end_of_turn]))}


def backend_of(description: Mapping[str, Any]) -> Any:
    """Build the `tokenizers.Tokenizer` of a description, which neither pads nor truncates."""
    backend = require("tokenizers", "finetune").Tokenizer.from_str(description["definition"])
    backend.no_padding()
    backend.no_truncation()
    return backend


def with_start(ids: list[int], start_ids: list[int]) -> list[int]:
    """Return a text's tokens behind the start tokens, unless the text has them already."""
    return ids if ids[: len(start_ids)] == start_ids else start_ids + ids


def positions_of(name: str) -> int | None:
    """Return the number of positions of the model that lies beside a tokenizer, if there is one."""
    with suppress(OSError, ValueError):
        config = require("transformers", "finetune").AutoConfig.from_pretrained(name, trust_remote_code=False)
        return getattr(config.get_text_config(), "max_position_embeddings", None)
    return None


def _generation_stops(name: str) -> list[int]:
    with suppress(OSError, ValueError):
        stops = require("transformers", "finetune").GenerationConfig.from_pretrained(name).eos_token_id
        return stops if isinstance(stops, list) else [stops]
    return []


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"'data.chat_template': cannot read {path}: {cause(error)}.") from None
