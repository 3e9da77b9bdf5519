"""Working out which class each value or colour of a data set's masks stands for, and which are void."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trainctl.data.masks.class_table import Row, key_of
from trainctl.data.masks.mask_files import MaskScan, is_grey
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.messages import log
from trainctl.utils.text import printable

Reading = Literal["value", "level", "colour"]
"""What tells a pixel's class: its stored value, the grey level of its colour, or its colour."""
VoidSetting = int | str | list[int | str] | None

MAX_CLASSES = 255
_VOID_NAMES = {"void", "ignore", "ignored", "unlabelled", "unlabeled"}
_USUAL_VOID = "255"
_LARGEST_SMALL_INDEX = 32
# A value is taken for a blend of two others, at an edge, if it is below both of these.
_STRAY_SHARE = 0.001  # of all pixels
_STRAY_SOLIDITY = 0.25  # of its pixels, that have neighbours of the same value


@dataclass
class Coding:
    """How masks are read. It is made of plain values, since checkpoints store it.

    Attributes:
        reading: What a key is.
        names: The class of each key, in the classes' order, or None for a key that is void. Any other key is stray.
    """

    reading: Reading
    names: list[tuple[str, str | None]]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.names if name is not None))


def keys_of(scan: MaskScan, reading: Reading) -> list[str]:
    """Return the key of each of a mask's values."""
    if reading == "colour":
        return [f"#{colour:06x}" for colour in scan.colours]
    if reading == "level" and scan.kind == "palette":
        return [str(colour & 0xFF) if is_grey(colour) else f"#{colour:06x}" for colour in scan.colours]
    return [f"#{value:06x}" if scan.kind == "colour" else str(value) for value in scan.values]


def find_coding(
    scans: Sequence[MaskScan], table: list[Row], void: VoidSetting, layout_void: int | None, source: object
) -> Coding:
    """Work out the coding of some masks, and say what was assumed.

    Args:
        scans: The masks.
        table: The names that the data or the config gives, if any.
        void: The values, colours or classes that never count. `auto` finds them, and None has none.
        layout_void: A value that is void by the layout's convention, if it is the largest.
        source: Where the masks are, for messages.
    """
    reading = _reading(scans, table, source)
    common = _common_keys(scans, reading)
    if reading == "colour":
        names = _names_of_colours(table, common, source)
        void_keys = _void_by_name(names) if void == "auto" else _chosen_void(void, names)
    else:
        values = sorted(int(key) for key in common if not key.startswith("#"))
        names, void_keys = _names_of_values(values, scans, table, void, layout_void, source)
    coding = Coding(reading, [(key, name) for key, name in names.items() if key not in void_keys])
    coding.names += [(key, None) for key in void_keys]
    count = len(coding.classes)
    if count > MAX_CLASSES:
        raise InputError(
            f"The masks of {source} have {count:,} classes, and the limit is {MAX_CLASSES}. Do they number objects?"
        )
    if count < 2:
        raise InputError(
            f"The masks of {source} need two classes that are not void, and have {abridge(coding.classes) or 'none'}. "
            "See 'data.classes' and 'data.void'."
        )
    if found := [key for key in void_keys if key in common and void == "auto"]:
        shown = abridge(printable(f"{key} ({names[key]})" if names.get(key, key) != key else key) for key in found)
        log.info(f"In the masks, {shown} is void: it counts in no loss and no score. To change that, set data.void.")
    return coding


def _reading(scans: Sequence[MaskScan], table: list[Row], source: object) -> Reading:
    """Read values, unless the masks are in colour or their palettes disagree, as after a PNG optimiser."""
    kinds = Counter(scan.kind for scan in scans)
    has_colours = any(row.colour for row in table)
    if kinds["colour"] and (has_colours or 2 * kinds["colour"] > len(scans) or not table):
        return "colour"
    entries = {pair for scan in scans if scan.kind == "palette" for pair in zip(scan.values, scan.colours, strict=True)}
    palettes_differ = len(entries) > len({value for value, _ in entries})
    if has_colours and (palettes_differ or _only_colours_fit(scans, table)):
        return "colour"
    if entries and (palettes_differ or kinds["grey"]) and all(is_grey(colour) for _, colour in entries):
        return "level"
    if palettes_differ and not table:
        raise InputError(
            f"The masks of {source} give one index different colours. Set data.classes to a table of colours, or to a "
            "list of names if the indices are right."
        )
    return "value"


def _only_colours_fit(scans: Sequence[MaskScan], table: list[Row]) -> bool:
    """Return whether a table without values has every colour of the masks, so that its order need not be theirs."""
    known = {row.colour for row in table}
    return all(row.value is None for row in table) and all(known.issuperset(keys_of(scan, "colour")) for scan in scans)


def _common_keys(scans: Sequence[MaskScan], reading: Reading) -> list[str]:
    """Return the keys that look like classes, and not like the blur of a JPEG or a resized mask, commonest first."""
    pixels: Counter[str] = Counter()
    solid: Counter[str] = Counter()
    for scan in scans:
        for key, count, solid_count in zip(keys_of(scan, reading), scan.counts, scan.solid, strict=True):
            pixels[key] += count
            solid[key] += solid_count
    rare = _STRAY_SHARE * pixels.total() if len(pixels) > 2 else 0  # a blend is a third value
    return [key for key, count in pixels.most_common() if count >= rare or solid[key] >= _STRAY_SOLIDITY * count]


def _names_of_colours(table: list[Row], common: list[str], source: object) -> dict[str, str]:
    names = {row.colour: row.name for row in table if row.colour}
    if not names:
        raise InputError(
            f"The masks of {source} are in colour ({abridge(common)}), so they need a colour table. Put a "
            "class_dict.csv of lines 'name,r,g,b' in the data's folder, or name such a file with data.classes=FILE."
        )
    return names


def _names_of_values(
    values: list[int],
    scans: Sequence[MaskScan],
    table: list[Row],
    void: VoidSetting,
    layout_void: int | None,
    source: object,
) -> tuple[dict[str, str], list[str]]:
    """Return the name of each value, and the void values."""
    if any(row.value is not None for row in table):
        names = {str(row.value): row.name for row in table}
        if values == [0, 255] and names.keys() == {"0", "1"} and void == "auto":
            names[_USUAL_VOID] = names["1"]
    else:
        given = [] if void == "auto" else [key_of(item) for item in _as_list(void)]
        names = _names_by_order([value for value in values if str(value) not in given], scans, table)
    if void != "auto":
        return names, _chosen_void(void, names)
    void_keys = _void_by_name(names)
    if _USUAL_VOID not in names:
        if values == [0, 1, 255] and not any({1, 255} <= set(scan.values) for scan in scans):
            raise InputError(
                f"Some masks of {source} have 1 where others have 255. If both are the foreground, set "
                "data.threshold=1. If 255 is void, set data.void=255."
            )
        void_keys.append(_USUAL_VOID)
    if values and values[-1] == layout_void and len(table) <= layout_void and str(layout_void) not in void_keys:
        void_keys.append(str(layout_void))
    return names, void_keys


def _names_by_order(values: list[int], scans: Sequence[MaskScan], table: list[Row]) -> dict[str, str]:
    """Name values that are either indices, with 255 left out, or grey levels that are spread out to be seen."""
    listed = [row.name for row in table]
    if values == [0, 255] and len(listed) <= 2:
        log.info("The masks hold only 0 and 255, so they are binary, and 255 is class 1.")
        background, foreground = ["background", *(listed or ["foreground"])][-2:]
        return {"0": background, "255": foreground}
    indices = [value for value in values if value not in (255, 65535) and value >= 0]
    has_small_values = any(0 < value <= _LARGEST_SMALL_INDEX for value in values)
    are_indices = has_small_values or all(scan.kind == "palette" for scan in scans)
    if listed and (are_indices or len(listed) != len(values)):
        return {str(index): name for index, name in enumerate(listed)}
    if not are_indices:
        return dict(zip(map(str, values), listed or map(str, values), strict=True))
    largest = max(indices, default=0)
    has_few_gaps = largest <= 2 * len(indices) + _LARGEST_SMALL_INDEX
    return {str(value): str(value) for value in (range(largest + 1) if has_few_gaps else indices)}


def _void_by_name(names: dict[str, str]) -> list[str]:
    """Return the keys whose names say that they are void, unless that would leave a single class."""
    keys = [key for key, name in names.items() if name.strip("_").lower() in _VOID_NAMES]
    others = {name for key, name in names.items() if key not in keys}
    return keys if len(others) > 1 else []


def _chosen_void(void: VoidSetting, names: dict[str, str]) -> list[str]:
    keys = []
    for item in _as_list(void):
        key = key_of(item)
        named = [key] if key else [key for key, name in names.items() if name.casefold() == str(item).casefold()]
        if not named:
            raise InputError(f"'data.void': there is no class '{item}'. {suggest(item, names.values())}")
        keys += named
    return list(dict.fromkeys(keys))


def _as_list(void: VoidSetting) -> list[Any]:
    if void is None:
        return []
    return void if isinstance(void, list) else [void]
