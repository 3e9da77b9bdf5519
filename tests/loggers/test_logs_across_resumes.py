"""Each step stands once, wherever a kill cut the file."""

from pathlib import Path

from tests.support import runs
from trainctl.loggers import CSVLogger, TensorBoardLogger


def logged(kind, first, last, folder="run"):
    Path(folder).mkdir(exist_ok=True)
    logger = kind()
    logger.start(Path(folder), {}, first - 1)
    for step in range(first, last + 1):
        scores = {"val/loss": step / 7} if step % 3 == 0 else {}
        logger.log({"epoch": step / 3, "train/loss": 1 / step, "lr": 0.1, **scores}, step)
    logger.flush()
    return logger


def test_a_csv_cut_at_any_byte_after_the_checkpoint():
    logged(CSVLogger, 1, 12)
    path = Path("run/metrics.csv")
    whole = path.read_bytes()
    assert runs.column("run", "train/loss") == {step: 1 / step for step in range(1, 13)}
    for end in range(whole.index(b"\n10,"), len(whole)):
        path.write_bytes(whole[:end] + b"\0" * (end % 2))
        logged(CSVLogger, 10, 12)
        assert path.read_bytes() == whole


def test_a_csv_that_a_spreadsheet_has_saved():
    logged(CSVLogger, 1, 6)
    path = Path("run/metrics.csv")
    whole = runs.rows("run")
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    logged(CSVLogger, 5, 6)
    assert runs.rows("run") == whole

    path.write_text(text.replace(",", ";"))
    logged(CSVLogger, 5, 6)
    (kept,) = Path("run").glob("metrics-*.csv")
    assert kept.read_text() == text.replace(",", ";")
    assert runs.rows("run") == whole[4:]


def test_events_cut_at_any_byte_after_the_checkpoint():
    logged(TensorBoardLogger, 1, 3, "short")
    logged(TensorBoardLogger, 1, 4)
    (short,) = Path("short/tensorboard").iterdir()
    (path,) = Path("run/tensorboard").iterdir()
    whole = runs.events("run")
    data = path.read_bytes()
    for end in range(short.stat().st_size, len(data), 3):
        for each in path.parent.iterdir():
            each.unlink()
        path.write_bytes(data[:end])
        logged(TensorBoardLogger, 4, 4)
        assert runs.events("run") == whole


def test_tensorboard_shows_the_test_scores_once_after_any_number_of_resumes():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged(TensorBoardLogger, 1, 3)
    for _ in range(2):
        logged(TensorBoardLogger, 4, 3).log({"test/loss": 0.5}, 3)
    logged(TensorBoardLogger, 4, 6)
    shown = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in shown.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in shown.Scalars("test/loss")] == [3]
