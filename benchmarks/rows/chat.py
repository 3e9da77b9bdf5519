"""An epoch of LoRA fine-tuning on some rows of GSM8K, against TRL. Each side runs in a process of its own."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.harness import Bench, Skipped
from benchmarks.table import Line, at_least, at_most, compare

BATCH_SIZE = 16
JOB = ["+recipe=chat_sft", "data.val_fraction=0", "task.prompts=[]", "microbatch_size=4", "precision=fp32"]
TUNED = {"train_sampling_strategy": "batch_rebalance"}


def measure(bench: Bench) -> Iterator[Line]:
    if not bench.gsm8k:
        raise Skipped("It needs GSM8K's train.jsonl: give --gsm8k FILE")
    rows = bench.scratch / "rows.jsonl"
    tokens = _write_rows(bench.gsm8k, rows, bench.chat_model, BATCH_SIZE * bench.size(3, quick=1, cuda=10))
    epochs = bench.size(1, quick=1, cuda=2)  # only the last is timed

    def run(*command: object) -> dict[str, float]:
        with bench.folder() as folder:
            printed = bench.command(command, folder)[1]
        return next(json.loads(line) for line in printed.splitlines() if line.startswith('{"seconds"'))

    job = [f"model.name={bench.chat_model}", f"data.train={rows}", f"max_duration={epochs}ep"]
    job += [f"accelerator={bench.device}", "+callback.probe._target_=benchmarks.scripts.probes.TimeLastEpoch"]
    trl = partial(run, "-m", "benchmarks.scripts.trl_sft", bench.chat_model, rows, bench.device, epochs)
    peers = {"TRL": trl, "tuned TRL": partial(trl, "--settings", json.dumps(TUNED), "--keep-memory")}
    found = bench.alternate({"trainctl": partial(run, "-m", "trainctl", "fit", *JOB, *job), **peers}, 3)

    memory = "GPU" if bench.cuda else "resident"
    rates = {side: [tokens / each["seconds"] for each in runs] for side, runs in found.items()}
    sizes = {side: [each[memory] / 2**30 for each in runs] for side, runs in found.items()}
    for peer, targets in {"TRL": (at_least(2), at_most(0.7)), "tuned TRL": (None, None)}.items():
        yield compare(f"trainctl / {peer}", rates["trainctl"], rates[peer], "tokens/s", targets[0])
        yield compare(f"trainctl / {peer}, peak {memory} memory", sizes["trainctl"], sizes[peer], "GiB", targets[1])


def _write_rows(gsm8k: Path, path: Path, model: str, count: int) -> int:
    """Write GSM8K's first rows as dialogues, and return how many tokens they have in the model's template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = 0
    with gsm8k.open(encoding="utf-8") as source, path.open("w", encoding="utf-8") as file:
        for row in map(json.loads, islice(source, count)):
            prompt = [{"role": "user", "content": row["question"]}]
            completion = [{"role": "assistant", "content": row["answer"]}]
            tokens += len(tokenizer.apply_chat_template(prompt + completion, return_dict=False))
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return tokens
