"""Sending the rows of `trainctl predict` where they were asked for: to a table, to masks and to overlays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.data.image.decode import open_image
from trainctl.data.image.overlays import draw_prediction
from trainctl.inference.predict.coco_results import write_coco_results
from trainctl.inference.predict.pictures import PictureFolder
from trainctl.inference.predict.rows import ORIGIN, Row, write_rows
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural


class Predictions(NamedTuple):
    """Rows that are computed as they are read, with what they mean and the description of the model's data."""

    outputs: OutputSpec
    rows: Iterable[Row]
    info: DataInfo


@dataclass
class Destinations:
    """Where predictions go."""

    output: Path | None
    """A file for the rows or a folder for masks. None is standard output."""
    form: str | None
    """The rows' format. None if `output` was given as a folder, and no rows were asked for."""
    is_folder: bool = False
    overlays: Path | None = None
    input_folders: list[Path] = field(default_factory=list)


def write_predictions(predictions: Predictions, to: Destinations) -> None:
    """Write all that is asked for, and say where it went. What does not suit the model is refused before any work."""
    outputs = predictions.outputs
    _refuse_unsuited(outputs, to)
    masks = PictureFolder(to.output, ".png", to.input_folders) if to.output and to.is_folder else None
    overlays = PictureFolder(to.overlays, ".jpg", to.input_folders) if to.overlays else None
    rows = _with_pictures_written(predictions, masks, overlays)
    file = None if masks else to.output
    if to.form is None:
        count = sum(1 for _ in rows)
    elif to.form == "coco":
        count = write_coco_results(rows, outputs, file)
    else:
        left_out = (ORIGIN, "mask") if outputs.kind == "mask" else (ORIGIN,)
        count = write_rows(({key: row[key] for key in row if key not in left_out} for row in rows), file, to.form)
    if file:
        log.info(
            f"Wrote {'the boxes of ' + plural(count, 'image') if to.form == 'coco' else plural(count, 'row')} to {file}"
        )
    for noun, pictures in (("mask", masks), ("overlay", overlays)):
        if pictures:
            log.info(f"Wrote {plural(count, noun)} to {pictures.folder}")
    if outputs.kind == "mask" and not (masks or overlays):
        log.info("These rows give each class's share of an image. For the masks themselves, add --output DIR/.")


def _refuse_unsuited(outputs: OutputSpec, to: Destinations) -> None:
    if to.is_folder and outputs.kind != "mask":
        advice = " For pictures with the boxes drawn, use --overlays." if outputs.is_drawn else ""
        raise InputError(f"--output must be a file, but {to.output} is a folder.{advice}")
    if to.overlays and not outputs.is_drawn:
        raise InputError("--overlays draws masks or boxes, and this model predicts neither.")
    if to.form == "coco" and outputs.kind != "boxes":
        raise InputError("--format coco is for boxes, which this model does not predict.")


def _with_pictures_written(
    predictions: Predictions, masks: PictureFolder | None, overlays: PictureFolder | None
) -> Iterator[Row]:
    for row in predictions.rows:
        name = str(row["input"])
        if masks:
            masks.write(row["mask"], name)
        if overlays:
            if ORIGIN not in row:
                raise InputError("--overlays needs the image files, and the run's data does not say where they are.")
            photo = open_image(row[ORIGIN].image, ranges=predictions.info.preprocessing.get("pixel_ranges", {}))
            overlays.write(draw_prediction(photo, row, predictions.outputs), name)
        yield row
