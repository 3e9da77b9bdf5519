"""LoRA fine-tuning on GSM8K, against TRL. Each side runs in a process of its own.

Each round takes the next rows of the file. Every side trains two epochs on them, of which the second is timed.
"""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.harness import Bench, Skipped
from benchmarks.table import Line, compare

BATCH_SIZE = 16
ROUNDS = 3
ROWS = "rows.jsonl"
JOB = [
    *("+recipe=chat_sft", f"data.train={ROWS}", "data.val_fraction=0", "task.prompts=[]", "max_duration=2ep"),
    *("microbatch_size=4", "precision=fp32", "+callback.probe._target_=benchmarks.scripts.probes.TimeLastEpoch"),
]
TUNED = {"train_sampling_strategy": "batch_rebalance"}


def measure(bench: Bench) -> Iterator[Line]:
    if not bench.gsm8k:
        raise Skipped("It needs GSM8K's train.jsonl: give --gsm8k FILE")
    count = BATCH_SIZE * bench.size(1, quick=1, cuda=10)
    paths = [bench.scratch / f"rows-{number}.jsonl" for number in range(ROUNDS)]
    tokens = [
        _write_rows(bench.gsm8k, number * count, count, bench.chat_model, path) for number, path in enumerate(paths)
    ]

    def run(command: list[str], rows: Iterator[Path]) -> dict[str, float]:
        with bench.folder() as folder:
            (folder / ROWS).write_bytes(next(rows).read_bytes())
            printed = bench.command(command, folder)[1]
        return next(json.loads(line) for line in printed.splitlines() if line.startswith('{"seconds"'))

    trl = ["-m", "benchmarks.scripts.trl_sft", bench.chat_model, ROWS, bench.device, "2"]
    commands = {
        "trainctl": ["-m", "trainctl", "fit", *JOB, f"model.name={bench.chat_model}", f"accelerator={bench.device}"],
        "TRL": trl,
        "tuned TRL": [*trl, "--settings", json.dumps(TUNED), "--keep-memory"],
    }
    found = bench.alternate({side: partial(run, command, iter(paths)) for side, command in commands.items()}, ROUNDS)

    memory = "GPU" if bench.cuda else "resident"
    rates = {
        side: [tokens[number] / each["seconds"] for number, each in enumerate(runs)] for side, runs in found.items()
    }
    sizes = {side: [each[memory] / 2**30 for each in runs] for side, runs in found.items()}
    for peer in ("TRL", "tuned TRL"):
        yield compare(f"trainctl / {peer}", rates["trainctl"], rates[peer], "tokens/s")
        yield compare(f"trainctl / {peer}, peak {memory} memory", sizes["trainctl"], sizes[peer], "GiB")


def _write_rows(gsm8k: Path, first: int, count: int, model: str, path: Path) -> int:
    """Write some of GSM8K's rows as dialogues, and return how many tokens they have in the model's template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = 0
    with gsm8k.open(encoding="utf-8") as source, path.open("w", encoding="utf-8") as file:
        for row in map(json.loads, islice(source, first, first + count)):
            prompt = [{"role": "user", "content": row["question"]}]
            completion = [{"role": "assistant", "content": row["answer"]}]
            tokens += len(tokenizer.apply_chat_template(prompt + completion, return_dict=False))
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return tokens
