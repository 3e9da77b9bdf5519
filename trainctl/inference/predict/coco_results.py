"""The streaming writer of boxes in COCO's format of results, which pycocotools' `loadRes` reads."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainctl.core.outputs import OutputSpec
from trainctl.inference.destination import opened, writing
from trainctl.inference.predict.rows import ORIGIN, Row
from trainctl.utils.errors import InputError


def write_coco_results(rows: Iterable[Row], outputs: OutputSpec, output: Path | None) -> int:
    """Write one JSON list of all the rows' boxes to `output`, or to standard output, and return the number of rows."""
    count = 0
    separator = "[\n"
    names = outputs.names or []
    category_ids = dict(zip(names, outputs.ids or range(1, len(names) + 1), strict=True))
    inputs: dict[Any, str] = {}  # by their ids
    with opened(output) as file:
        for row in rows:
            count += 1
            image_id = _image_id(row)
            if inputs.setdefault(image_id, row["input"]) != row["input"]:
                raise InputError(
                    f"{inputs[image_id]} and {row['input']} would both have the id {image_id}. Rename one."
                )
            for result in _results(row, image_id, category_ids):
                with writing(output or "the output"):
                    file.write(separator + json.dumps(result))
                separator = ",\n"
        with writing(output or "the output"):
            file.write("\n]\n" if separator == ",\n" else "[]\n")
    return count


def _image_id(row: Row) -> int | str:
    """Return the id in the file that lists the image. Without one, it is the stem, as a number if it can be."""
    origin = row.get(ORIGIN)
    if origin and origin.image_id is not None:
        return origin.image_id
    stem = Path(str(row["input"])).stem
    return int(stem) if stem.isdecimal() else stem


def _results(row: Row, image_id: int | str, category_ids: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The classes' ids are those of the file that lists the image, if one does."""
    origin = row.get(ORIGIN)
    if origin and origin.category_ids:
        category_ids = origin.category_ids
    for found in row["prediction"]:
        if found["label"] in category_ids:
            left, top, right, bottom = found["box"]
            box = [round(value, 4) for value in (left, top, right - left, bottom - top)]
            category = category_ids[found["label"]]
            yield {"image_id": image_id, "category_id": category, "bbox": box, "score": found["confidence"]}
