"""Tokens that the data's tokenizer has, and a pretrained model has not."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainctl.core.draws import generators_kept
from trainctl.models.hub import quietly, transformers
from trainctl.models.named_rows import token_names
from trainctl.utils.errors import InputError


def find_added_tokens(source: str, rows: int, tokenizer: Mapping[str, Any]) -> list[int]:
    """Return the ids of the added tokens. Refuse a tokenizer that is too large because it is another one.

    Args:
        source: The model's name or folder.
        rows: The number of its embeddings, of which the last may be spare.
        tokenizer: The description of the data's tokenizer.
    """
    size = tokenizer["vocab_size"]
    own: dict[str, int] = {}
    with suppress(OSError, ValueError, TypeError), quietly():
        if not Path(source).is_dir() or any(Path(source).glob("*tokenizer*")):
            own = transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=False).get_vocab()
    first = min(rows, len(own) or rows)
    if size <= first:
        return []
    names = token_names({"tokenizer": tokenizer}) or []
    if all(names[number] == token for token, number in own.items() if number < first):
        return list(range(first, size))
    if size > rows:
        raise InputError(
            f"'data.tokenizer' has {size:,} tokens, but '{source}' knows only {rows:,}, and by other numbers. Use the "
            "model's own tokenizer, to which tokens may be added."
        )
    return []


@torch.no_grad()
def add_rows(model: Any, tokens: list[int], rows: int) -> None:
    """Grow the embeddings and the head to `rows`, and start the rows from `tokens` on at the mean of those before.

    At the mean, a new token hardly changes what the model says about the others.
    """
    with generators_kept(), quietly():
        model.resize_token_embeddings(rows, mean_resizing=False)
    first = tokens[0]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in layer.parameters(recurse=False) if layer is not None else ():
            parameter[first:] = parameter[:first].double().mean(0)
