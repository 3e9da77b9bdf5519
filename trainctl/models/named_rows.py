"""Reordering the rows of saved embeddings and heads to match a job's tokens, classes or targets."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainctl.core.info import DataInfo
from trainctl.models.parts import head
from trainctl.models.weight_names import Weights
from trainctl.utils.errors import abridge

Names = Sequence[str | None]
"""What each row stands for. None is a row without a name."""


def match_rows(model: nn.Module, source: Weights, before: DataInfo, now: DataInfo) -> tuple[Weights, list[str]]:
    """Reorder `source`, which has the model's names and was trained on the data `before`, for the data `now`.

    A row for a token or a class that is new keeps the model's own starting values.

    Returns:
        The weights, and lines that say what was matched.
    """
    source = dict(source)
    lines = []
    old_tokens = token_names(before.preprocessing)
    new_tokens = token_names(now.preprocessing)
    old_outputs = before.classes or before.extra.get("targets")
    new_outputs = now.classes or now.extra.get("targets")
    output_layer = _output_layer(model)
    if old_tokens and new_tokens and old_tokens != new_tokens:
        layers = _token_embeddings(model, len(new_tokens))
        if not now.num_classes and output_layer is not None:  # it predicts tokens
            layers.append(output_layer)
        untied = {tuple(_entries(model, layer, source)): layer for layer in layers}.values()
        moved = [_reorder_rows(model, layer, source, old_tokens, new_tokens) for layer in untied]
        if any(moved):
            lines.append(_describe_match("token", old_tokens, new_tokens))
    # A detector needs more outputs than it has classes, and its last layer has no row for each.
    if old_outputs and new_outputs and output_layer is not None and now.num_classes in (None, len(new_outputs)):
        if old_outputs != new_outputs and _reorder_rows(model, output_layer, source, old_outputs, new_outputs):
            lines.append(_describe_match("class" if now.classes else "target", old_outputs, new_outputs))
        if "target_std" in before.extra and "target_std" in now.extra:
            _rescale(model, output_layer, source, before.extra, now.extra)
    return source, lines


def token_names(preprocessing: Mapping[str, Any]) -> Names | None:
    """List the tokens by id, or return None for data that has none."""
    if preprocessing.get("type") == "characters":
        return [*preprocessing["vocabulary"], "<unk>"]
    if preprocessing.get("type") == "row":  # each column's categories, after the one for an unseen category
        columns = {each["name"]: each["categories"] for each in preprocessing["features"] if "categories" in each}
        return [f"{name}={category}" for name, learned in columns.items() for category in ("(unseen)", *learned)]
    tokenizer = preprocessing.get("tokenizer") or {}
    if "definition" not in tokenizer:
        return tokenizer.get("vocabulary")
    definition = json.loads(tokenizer["definition"])
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, dict):
        by_id = {number: token for token, number in vocabulary.items()}
    else:  # a unigram model lists its tokens with their scores
        by_id = {number: token for number, (token, _) in enumerate(vocabulary)}
    by_id |= {added["id"]: added["content"] for added in definition.get("added_tokens", ())}
    return [by_id.get(number) for number in range(max(by_id) + 1)]


def _token_embeddings(model: nn.Module, tokens: int) -> list[nn.Module]:
    """Return the embedding tables that have a row for each of `tokens` tokens."""
    get_embeddings = getattr(model, "get_input_embeddings", None)
    if hasattr(model, "base_model_prefix") and callable(get_embeddings):
        return [get_embeddings()]
    tables: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.num_embeddings >= tokens
        if not any(word in name.lower() for word in ("pos", "wpe", "type"))
    }
    exact: list[nn.Module] = [table for table in tables.values() if table.num_embeddings == tokens]
    return exact or list(tables.values())[:1]


def _output_layer(model: nn.Module) -> nn.Module | None:
    """Return the layer that has a row for each output, if there is one."""
    if hasattr(model, "base_model_prefix"):
        layer = model.get_output_embeddings()  # type: ignore[operator]
        if layer is not None:
            return layer
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [module for part in head(model) for module in part.modules() if isinstance(module, kinds)]
    return layers[-1] if layers else None


def _entries(model: nn.Module, layer: nn.Module, source: Weights) -> dict[str, nn.Parameter]:
    """Return the layer's parameters that `source` has, under each of their names."""
    if hasattr(layer, "token_adapter"):  # peft's wrapper, which trains the rows of added tokens
        layer = layer.get_submodule("token_adapter.base_layer")
    ids = {id(parameter) for parameter in layer.parameters(recurse=False)}
    named = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if id(parameter) in ids and name in source}


def _reorder_rows(model: nn.Module, layer: nn.Module, source: Weights, old: Names, new: Names) -> bool:
    """Reorder the layer's rows in `source` from the names `old` to the names `new`.

    Returns whether the layer has rows for these names, in the model and in `source`.
    """
    old_row_of = {name: row for row, name in enumerate(old) if name is not None}
    new_rows = [row for row, name in enumerate(new) if name in old_row_of]
    old_rows = [old_row_of[name] for name in new if name in old_row_of]
    moved = False
    for name, parameter in _entries(model, layer, source).items():
        saved = source[name]
        if is_lazy(parameter) or not new_rows:  # a lazy one has no values of its own to mix with
            del source[name]
            moved = not new_rows
        elif saved.shape[1:] == parameter.shape[1:] and len(saved) >= len(old) and len(parameter) >= len(new):
            source[name] = parameter.detach().clone()
            source[name][new_rows] = saved[old_rows].to(parameter)
            moved = True
    return moved


def _rescale(model: nn.Module, layer: nn.Module, source: Weights, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Rescale a regression head in `source`, so that its predictions stay the same on the new data.

    A model learns standardised targets, and other data has another mean and standard deviation.
    """
    for name in _entries(model, layer, source):
        values = source[name] = source[name].to(torch.float32, copy=True)
        for row, target in enumerate(now["targets"][: len(values)]):
            if target in before["targets"]:
                old_row = before["targets"].index(target)
                values[row] *= before["target_std"][old_row] / now["target_std"][row]
                if values.ndim == 1:
                    values[row] += (before["target_mean"][old_row] - now["target_mean"][row]) / now["target_std"][row]


def _describe_match(kind: str, old: Names, new: Names) -> str:
    known = set(old)
    fresh = [name for name in new if name not in known and name is not None]
    line = f"Rows are matched by {kind}: {len(new) - len(fresh):,} of {len(new):,} are loaded"
    return f"{line}, and these are new: {abridge(map(repr, fresh), 4)}." if fresh else f"{line}."
