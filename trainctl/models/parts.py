"""Finding parts of a model: by a pattern on names, or by what they do."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from trainctl.utils.errors import InputError, abridge, suggest

T = TypeVar("T")

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_CLASS = re.compile(r"Norm(\dd)?$")  # such as LlamaRMSNorm, which is a plain Module
_BIAS = re.compile(r"^bias($|_)|_bias$")
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_ROLES = ("backbone", "head", "norms")


def matching(pattern: str, names: Mapping[T, str], model: nn.Module) -> set[T]:
    """Return the items of `names` whose name, or that of an enclosing module, matches the pattern. `*` spans dots.

    Where the model has nothing of that name, `head` is its output layer, `backbone` all the rest, and `norms` its
    normalisation layers.
    """
    matches = {item for item, name in names.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
    if matches or pattern not in _ROLES:
        return matches
    if pattern == "norms":
        in_norms = {item for module in model.modules() if _is_norm(module) for item in _contents(module)}
        return {item for item in names if item in in_norms}
    in_head = {item for module in head(model) for item in _contents(module)}
    in_model = _contents(model)
    selected = in_model & in_head if pattern == "head" else in_model - in_head
    return {item for item in names if item in selected}


def require_matching(pattern: str, names: Mapping[T, str], model: nn.Module, key: str) -> set[T]:
    """Return what `matching` does. If nothing matches, raise an `InputError` for the config key `key`, with hints."""
    if matches := matching(pattern, names, model):
        return matches
    paths = [name.split(".") for name in names.values()]
    prefixes = dict.fromkeys(".".join(path[:end]) for path in paths for end in range(1, len(path) + 1))
    deeper = [prefix for prefix in prefixes if fnmatchcase(prefix, f"*.{pattern}")]
    if deeper:
        alternative = f" or '*.{pattern}'" if len(deeper) > 1 else ""
        hint = f"A pattern starts at the top: did you mean '{deeper[0]}'{alternative}? "
    else:
        suggestion = suggest(pattern, [*prefixes, *_ROLES])
        hint = f"{suggestion} " if suggestion.startswith("Did") else ""
    parts = abridge(dict.fromkeys(path[0] for path in paths), 12)
    raise InputError(f"'{key}': no parameter matches '{pattern}'. {hint}The model's parts are {parts}.")


def head(model: nn.Module) -> list[nn.Module]:
    """Return the modules that turn features into outputs."""
    children = {name: child for name, child in model.named_children() if _has_parameters(child)}
    if "head" in children:
        return [children["head"]]
    body = children.get(getattr(model, "base_model_prefix", ""))  # Hugging Face's name for all but the head
    if body is not None:
        return [child for child in children.values() if child is not body]
    get_classifier = getattr(model, "get_classifier", None)  # timm
    if callable(get_classifier):
        classifier = get_classifier()
        candidates = classifier if isinstance(classifier, tuple) else (classifier,)
        modules = [module for module in candidates if isinstance(module, nn.Module)]
        if any(map(_has_parameters, modules)):
            return modules
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, nn.Linear | _ConvNd)]
    return layers[-1:]


def head_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for module in head(model) for parameter in module.parameters()}


def norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    """Return every bias, and every parameter of a normalisation layer."""
    return {
        parameter for module, name, parameter in _parameters_by_module(model) if _is_norm(module) or _BIAS.search(name)
    }


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the weight matrices and filters, without embeddings, the head, and tensors such as a class token."""
    tables = {p for module, _, p in _parameters_by_module(model) if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    weights = {
        parameter
        for module, name, parameter in _parameters_by_module(model)
        if ("weight" in name or name == "original") and parameter.ndim > 1 and not _is_norm(module)
    }
    return weights - tables - head_parameters(model)


def heights(model: nn.Module) -> dict[nn.Parameter, int]:
    """Return how many layers each parameter lies below the top, as in BEiT (arXiv 2106.08254).

    Each block is a layer. So is all that comes before the first, and all that comes after the last.
    """
    top = head_parameters(model)
    blocks = [block for block in _blocks(model) if not top.issuperset(block.parameters())]
    if not blocks:
        blocks = [module for module in model.modules() if _is_leaf(module) and not top.issuperset(module.parameters())]
    numbers: dict[nn.Parameter, int] = {}
    count = 0
    for block in blocks:
        # A norm layer that stands by itself belongs with the layer before it.
        if count == 0 or any(parameter.ndim > 1 for parameter in block.parameters()):
            count += 1
        numbers |= {parameter: count for parameter in block.parameters() if parameter not in numbers}
    order = list(model.parameters())
    depths = {}
    depth = 0
    last = max((index for index, parameter in enumerate(order) if parameter in numbers), default=-1)
    for index, parameter in enumerate(order):
        depth = numbers.get(parameter, depth)
        # An embedding that the head shares stays at the bottom.
        depths[parameter] = count + 1 if index > last else depth
    return {parameter: count + 1 - depth for parameter, depth in depths.items()}


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost containers. A stage, which holds repeated blocks, is opened too."""
    for child in module.children():
        if isinstance(module, _CONTAINERS) and not any(map(_repeats, child.modules())):
            yield child
        else:
            yield from _blocks(child)


def _repeats(module: nn.Module) -> bool:
    """Return whether `module` is a container with several blocks of one class."""
    kinds = [type(child) for child in module.children() if not _is_leaf(child) and not isinstance(child, _CONTAINERS)]
    return isinstance(module, _CONTAINERS) and len(set(kinds)) < len(kinds)


def _contents(module: nn.Module) -> set[object]:
    return {*module.parameters(), *module.buffers(), *module.modules()}


def _parameters_by_module(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield each parameter with the module that holds it directly, and its name there."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield module, name, parameter


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, _NORMS) or bool(_NORM_CLASS.search(type(module).__name__))


def _is_leaf(module: nn.Module) -> bool:
    return not any(map(_has_parameters, module.children()))


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
