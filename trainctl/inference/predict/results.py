"""Sending the rows of `trainctl predict` where they were asked for: to a table, to masks and to overlays."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.core.task import Task
from trainctl.data.image.decode import open_image
from trainctl.data.image.overlays import draw_prediction
from trainctl.inference.predict.coco_results import write_coco_results
from trainctl.inference.predict.embeddings import require_head, with_embeddings, write_embeddings
from trainctl.inference.predict.pictures import PictureFolder
from trainctl.inference.predict.ranking import ranked_rows
from trainctl.inference.predict.rows import ORIGIN, Row, write_rows
from trainctl.inference.predict.submission import write_submission
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural


class Predictions(NamedTuple):
    """Rows that are computed as they are read, with what they mean, the task that computes them and its data."""

    outputs: OutputSpec
    rows: Iterable[Row]
    task: Task
    info: DataInfo
    folder: Path | None = None
    """The folder that holds all the inputs, where they are a split's and not named by the user."""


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
    embeddings: Path | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """The run's config, whose data is never written over."""
    drawn_above: float = 0.0
    """The confidence above which a box is drawn, where the rows have more than are worth seeing."""


def write_predictions(predictions: Predictions, to: Destinations) -> None:
    """Write all that is asked for, and say where it went. What does not suit the model is refused before any work."""
    outputs = predictions.outputs
    _refuse_unsuited(outputs, to)
    folders = [predictions.folder] if predictions.folder else to.input_folders
    masks = PictureFolder(to.output, ".png", folders, to.config) if to.output and to.is_folder else None
    overlays = PictureFolder(to.overlays, ".jpg", folders, to.config) if to.overlays else None
    rows = _with_pictures_written(predictions, masks, overlays, to.drawn_above)
    if to.embeddings:
        require_head(predictions.task)
        rows = write_embeddings(with_embeddings(predictions.task, rows), to.embeddings)
    if outputs.ranks:
        rows = ranked_rows(rows, keep_order=to.embeddings is not None)
    file = None if masks else to.output
    if to.form is None:
        count = sum(1 for _ in rows)
    elif to.form == "submission" and outputs.submission:
        count = write_submission(rows, outputs.submission, file)
    elif to.form == "coco":
        count = write_coco_results(rows, outputs, file)
    else:
        left_out = (ORIGIN, "mask") if outputs.kind == "mask" else (ORIGIN,)
        count = write_rows(({key: row[key] for key in row if key not in left_out} for row in rows), file, to.form)
    if file:
        log.info(
            f"Wrote {'the boxes of ' + plural(count, 'image') if to.form == 'coco' else plural(count, 'row')} to {file}"
        )
    if to.embeddings:
        log.info(f"Wrote {plural(count, 'embedding')} to {to.embeddings}")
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
    if to.form == "submission" and outputs.submission is None:
        raise InputError("--format submission is for a task with an official scorer, which this model's has not.")
    if to.form == "coco" and outputs.kind != "boxes":
        raise InputError("--format coco is for boxes, which this model does not predict.")


def _with_pictures_written(
    predictions: Predictions, masks: PictureFolder | None, overlays: PictureFolder | None, drawn_above: float
) -> Iterator[Row]:
    for row in predictions.rows:
        name = str(row["input"])
        if masks:
            masks.write(row["mask"], name)
        if overlays:
            if ORIGIN not in row:
                raise InputError("--overlays needs the image files, and the run's data does not say where they are.")
            photo = open_image(row[ORIGIN].image, ranges=predictions.info.preprocessing.get("pixel_ranges", {}))
            drawn = row
            if drawn_above:
                drawn = row | {"prediction": [box for box in row["prediction"] if box["confidence"] > drawn_above]}
            overlays.write(draw_prediction(photo, drawn, predictions.outputs), name)
        yield row
