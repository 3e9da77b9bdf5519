"""Peak memory of a rank under FSDP against one process, for a language model of 400 million parameters with AdamW.

Each side starts, steps and saves, and then resumes, steps and saves again. Its figure is the highest of any process.
"""

import json
from collections.abc import Iterator

from benchmarks.harness import Bench, Skipped
from benchmarks.table import Line, compare

RANKS = 4
LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 16}
TINY_LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def measure(bench: Bench) -> Iterator[Line]:
    if bench.cuda:
        raise Skipped("it measures main memory, with gloo")
    options = bench.size(LLAMA | {"vocab_size": 32_000}, quick=TINY_LLAMA)
    job = ["+recipe=gpt2_text", "model.name=llama", "model.pretrained=false", "data.tokenizer=characters"]
    job += [f"+model.options.{key}={value}" for key, value in options.items()]
    job += ["data.train=text.txt", "data.sequence_length=16", f"batch_size={RANKS}", "microbatch_size=null"]
    job += [
        "debug.limit_val_batches=1",
        "eval_interval=null",
        "task.prompts=[]",
        "checkpoint.keep=1",
        "accelerator=cpu",
    ]
    job += ["+callback.probe._target_=benchmarks.scripts.probes.PrintPeaks", "output_dir=run"]

    def peak(*layout: str) -> float:
        with bench.folder() as folder:
            (folder / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(500)))
            commands = [["-m", "trainctl", "fit", *job, *layout, f"max_duration={steps}ba"] for steps in (2, 4)]
            printed = "".join(bench.command(command, folder)[1] for command in commands)
        return max(json.loads(line)["resident"] for line in printed.splitlines() if line.startswith("{")) / 2**30

    ranks = bench.size(RANKS, quick=2)
    sharded = peak(f"devices={ranks}", "strategy=fsdp")
    yield compare(f"a rank of {ranks} / one process, peak resident memory", [sharded], [peak()], "GiB")
