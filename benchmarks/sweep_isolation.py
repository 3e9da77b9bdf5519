"""What a process per trial costs: 8 short trials as one sweep, against the same 8 as separate commands.

    python benchmarks/sweep_isolation.py [--trials 8]

The status is 1 if a trial's weights differ from its command's.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = ["max_duration=10ba", "accelerator=cpu"]  # ten steps of the quickstart, an evaluation and a checkpoint


def fit(folder: Path, *arguments: str) -> float:
    """The command's seconds."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "trainctl", "fit", *JOB, *arguments]
    if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def weights(run: Path) -> bytes:
    checkpoint = json.loads((run / "summary.json").read_text())["last_checkpoint"]
    return (run / checkpoint / "model.safetensors").read_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=8)
    seeds = range(parser.parse_args().trials)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fit(folder, "output_dir=warm-up")  # so that neither side pays for a cold disk cache
        separate = sum(fit(folder, f"seed={seed}", f"output_dir=alone-{seed}") for seed in seeds)
        swept = fit(folder, "-m", f"seed=range({len(seeds)})", "output_dir=sweep")
        same = all(weights(folder / f"alone-{seed}") == weights(folder / f"sweep/trial-{seed:03}") for seed in seeds)
    print(f"machine            {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"separate commands  {separate:.1f} s for {len(seeds)}")
    print(f"one sweep          {swept:.1f} s")
    print(f"ratio              {swept / separate:.2f}")
    print(f"same weights       {'yes' if same else 'NO'}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
