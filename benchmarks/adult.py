"""The `table` recipe beside scikit-learn's gradient boosting, on the Adult census data.

    python benchmarks/adult.py FOLDER

FOLDER has `adult-train.csv` and `adult-test.csv`, as UCI publishes them under the names `adult.data` and `adult.test`.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

LABEL = 14


def recipe(train: Path, test: Path, seed: int) -> tuple[float, float, float]:
    """Run the whole command, and return its test accuracy, its seconds and its CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        data = [f"data.train={train}", f"data.test={test}", f"data.label_column={LABEL}"]
        command = [sys.executable, "-m", "trainctl", "fit", "+recipe=table", *data, f"seed={seed}", "output_dir=run"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return summary["metrics"]["test/accuracy"], seconds, cpu_seconds


def boosting(train: Path, test: Path, seed: int) -> tuple[float, float, float]:
    """Read, fit and score with the library's defaults, and return the same figures."""
    start = time.perf_counter()
    cpu_start = time.process_time()
    options = {"header": None, "skipinitialspace": True, "na_values": "?", "comment": "|"}
    rows = pd.concat({"train": pd.read_csv(train, **options), "test": pd.read_csv(test, **options)})
    labels = rows.pop(LABEL).str.rstrip(".")
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category")).rename(columns=str)
    model = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=seed)
    accuracy = model.fit(rows.loc["train"], labels.loc["train"]).score(rows.loc["test"], labels.loc["test"])
    return accuracy, time.perf_counter() - start, time.process_time() - cpu_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    folder = options.folder.resolve()
    for side in (recipe, boosting):
        for seed in options.seeds:
            accuracy, seconds, cpu_seconds = side(folder / "adult-train.csv", folder / "adult-test.csv", seed)
            print(f"{side.__name__}, seed {seed}: {accuracy:.2%} in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU)")


if __name__ == "__main__":
    main()
