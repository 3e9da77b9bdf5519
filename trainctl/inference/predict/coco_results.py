"""The streaming writer of boxes in COCO's format of results, which pycocotools' `loadRes` reads."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainctl.core.outputs import OutputSpec
from trainctl.inference.destination import opened, writing
from trainctl.inference.predict.rows import ORIGIN, Row


def write_coco_results(rows: Iterable[Row], outputs: OutputSpec, output: Path | None) -> int:
    """Write one JSON list of all the rows' boxes to `output`, or to standard output, and return the number of rows."""
    count = 0
    separator = "[\n"
    names = outputs.names or []
    category_ids = dict(zip(names, outputs.ids or range(1, len(names) + 1), strict=True))
    with opened(output) as file:
        for row in rows:
            count += 1
            for result in _results(row, category_ids):
                with writing(output or "the output"):
                    file.write(separator + json.dumps(result))
                separator = ",\n"
        with writing(output or "the output"):
            file.write("\n]\n" if separator == ",\n" else "[]\n")
    return count


def _results(row: Row, category_ids: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Ids are those of the file that lists the image. Without one, its id is its stem, as a number if it can be."""
    origin = row.get(ORIGIN)
    stem = Path(str(row["input"])).stem
    image_id = int(stem) if stem.isdecimal() else stem
    if origin and origin.image_id is not None:
        image_id = origin.image_id
    if origin and origin.category_ids:
        category_ids = origin.category_ids
    for found in row["prediction"]:
        if found["label"] in category_ids:
            left, top, right, bottom = found["box"]
            box = [round(value, 4) for value in (left, top, right - left, bottom - top)]
            category = category_ids[found["label"]]
            yield {"image_id": image_id, "category_id": category, "bbox": box, "score": found["confidence"]}
