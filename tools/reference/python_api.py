"""The page on the Python API."""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from itertools import pairwise

from tools.reference.docstrings import Docstring
from tools.reference.markdown import code, fenced, inline, table

# The page's sections, with the members that it lists of each name. A member that is listed here is promised to users.
# A name without a module is in the package `trainctl`.
SECTIONS = {
    "Training and inference": {
        "Trainer": "task model output_dir fit evaluate predict save_checkpoint",
        "load": "",
        "trainctl.inference.model:TrainedModel": "model classes __call__ predict embed",
    },
    "Tasks": {
        "Task": """
            monitor predicts instead_of_predicting predict_options loss_decomposes compiles_with_loss
            forward loss log setup check_data check_model metrics measure derived train_step parameter_sets networks
            callbacks soft_targets vary_targets count_tokens predict answer labels eval_report output_spec export_spec
        """,
        "Loss": "sum count",
        "GenerativeTask": "codec generation stream",
        "OutputSpec": "kind names activation threshold problem_type ranks",
        "ExportSpec": "module input_name input_shape output_name examples pair_outputs",
        "trainctl.core.task:Stepper": "draws optimize",
    },
    "Data": {
        "DataModule": """
            info datasets prepare setup collate transform refresh order training_classes report raw_input
            describe_sample origin
        """,
        "DataInfo": "classes num_classes in_channels input_shape preprocessing",
        "Preprocessor": "fields input_name encode collate to_model decode draw_target example dynamic_axes describe",
        "InputField": "name kind suffixes shape",
        "Origin": "image",
        "one_row_per_sample": "",
    },
    "Hooks": {
        "Algorithm": """
            rank partial_gradients shardable varies_shapes drops_samples spoils_pretrained connect modify_model
            undo_surgery initialise start before_step transform_batch before_pass loss gradients after_step
            eval_weights cost
        """,
        "Callback": """
            on_fit_start on_step_start on_gradients on_step_end on_epoch_end on_eval_start on_eval_batch on_eval_end
            on_log on_save on_fit_end
        """,
        "Logger": "start log log_images log_text flush close",
        "Schedule": "__call__ start on_eval_end",
    },
    "What hooks receive": {
        "State": """
            model task optimizers clock metrics best loss info example settings device folder status ranks autocast
            try_forward request_save request_stop log_images log_text
        """,
        "trainctl.core.clock:Clock": "step epoch step_in_epoch samples tokens seconds progress reached periods steps",
        "trainctl.core.draws:Draws": "epoch shared uniform per_sample",
        "trainctl.core.state:Ranks": "rank size gather sum",
        "trainctl.core.resources:Resources": "data algorithms load_run",
        "Duration": "value parse",
    },
    "Errors": {"InputError": "", "RunError": ""},
}
_LINE_WIDTH = 100


def page() -> Iterator[str]:
    """Yield the page's blocks."""
    yield "# Python API"
    yield (
        "Import these names from `trainctl`. Classes without that prefix are only handed to your code. Members that "
        "are not listed are internal, and may change. The bundled parts, such as `trainctl.algorithms.MixUp`, take "
        "their [config keys](config/algorithm.md) as arguments."
    )
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name, members in names.items():
            module, _, short_name = name.rpartition(":")
            found = pkgutil.resolve_name(name if module else f"trainctl:{name}")
            node = ast.parse(inspect.getsource(found)).body[0]
            yield f"### {code(short_name if module else f'trainctl.{name}')}"
            if isinstance(node, ast.ClassDef):
                yield from _class(node, members.split(), is_constructed=not module)
            else:
                assert isinstance(node, ast.FunctionDef)
                yield from _function(node, name, Docstring.parse(ast.get_docstring(node)))


def _class(node: ast.ClassDef, members: list[str], is_constructed: bool) -> Iterator[str]:
    """Yield a class's description, its attributes as a table, and then its methods."""
    docstring = Docstring.parse(ast.get_docstring(node))
    functions = {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}
    if is_constructed and "__init__" in functions:
        yield from _function(functions["__init__"], node.name, docstring)
    else:
        yield from docstring.paragraphs

    attributes = docstring.entries("Attributes") | _attribute_docstrings(node)
    methods = {name: functions[name] for name in members if name in functions and name not in attributes}
    undocumented = [name for name in members if not (attributes.get(name) or _has_docstring(methods.get(name)))]
    if undocumented:
        raise ValueError(f"{node.name} has no docstring for {', '.join(undocumented)}.")

    defaults = _attribute_defaults(node) if node.name not in ("State", "Clock") else {}  # the engine fills these in
    rows = [[code(name), defaults.get(name, ""), inline(attributes[name])] for name in members if name in attributes]
    if any(default for _, default, _ in rows):
        yield table(["Attribute", "Default", "Meaning"], rows)
    else:
        yield table(["Attribute", "Meaning"], ([name, meaning] for name, _, meaning in rows))
    for name, method in methods.items():
        yield f"#### {code(f'{node.name}.{name}')}"
        yield from _function(method, name, Docstring.parse(ast.get_docstring(method)))


def _function(node: ast.FunctionDef, name: str, docstring: Docstring) -> Iterator[str]:
    yield fenced("python", _signature(node, name))
    yield from docstring.paragraphs
    yield table(["Argument", "Meaning"], ([code(key), inline(text)] for key, text in docstring.entries("Args").items()))
    if returns := docstring.sections.get("Returns"):
        yield f"**Returns:** {inline(returns)}"
    for error, condition in docstring.entries("Raises").items():
        yield f"**Raises {code(error)}:** {inline(condition)}"


def _signature(node: ast.FunctionDef, name: str) -> str:
    """Return the signature as it is written, without `self`, and with a line for each parameter if it is long."""
    arguments = node.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    positional = zip(arguments.args, defaults, strict=True)
    parameters = [_parameter(*pair) for pair in positional if pair[0].arg not in ("self", "cls")]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(f"*{_parameter(arguments.vararg)}" if arguments.vararg else "*")
    parameters += [_parameter(*pair) for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    if arguments.kwarg:
        parameters.append(f"**{_parameter(arguments.kwarg)}")
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    one_line = f"{name}({', '.join(parameters)}){returns}"
    if len(one_line) <= _LINE_WIDTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"])


def _parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _attribute_docstrings(node: ast.ClassDef) -> dict[str, str]:
    """Return the docstrings of properties, and the strings that follow annotated attributes, by name."""
    found = {}
    for item, following in pairwise([*node.body, None]):
        if isinstance(item, ast.AnnAssign) and isinstance(following, ast.Expr):
            found[ast.unparse(item.target)] = ast.literal_eval(following.value)
        elif isinstance(item, ast.FunctionDef) and any("property" in ast.unparse(each) for each in item.decorator_list):
            found[item.name] = ast.get_docstring(item) or ""
    return found


def _attribute_defaults(node: ast.ClassDef) -> dict[str, str]:
    annotated = [item for item in node.body if isinstance(item, ast.AnnAssign)]
    return {
        ast.unparse(item.target): code(ast.unparse(item.value))
        for item in annotated
        if item.value and not isinstance(item.value, ast.Call)
    }


def _has_docstring(method: ast.FunctionDef | None) -> bool:
    return method is not None and bool(ast.get_docstring(method))
