"""LoRA fine-tuning with TRL's `SFTTrainer`. It prints what `probes.TimeLastEpoch` prints for trainctl."""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.scripts.probes import now, peaks
from trainctl.runtime.allocator import keeping_memory


class TimeLastEpoch(TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_) -> None:
        self.began = now(args.device)

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == state.max_steps:
            print(json.dumps({"seconds": now(args.device) - self.began, **peaks(args.device)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path, help="JSON Lines, with `prompt` and `completion` as lists of messages")
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("epochs", type=int)
    parser.add_argument("--settings", type=json.loads, default={}, help="further arguments of SFTConfig, as JSON")
    parser.add_argument("--keep-memory", action="store_true", help="use trainctl's malloc settings")
    options = parser.parse_args()

    config = SFTConfig(
        output_dir="run",
        model_init_kwargs={"dtype": torch.float32},
        num_train_epochs=options.epochs,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        learning_rate=5e-4,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=options.device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options.settings,
    )
    with options.rows.open(encoding="utf-8") as file:
        rows = Dataset.from_list([json.loads(line) for line in file])
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(options.model, config, train_dataset=rows, peft_config=adapters, callbacks=[TimeLastEpoch()])
    with keeping_memory() if options.keep_memory else nullcontext():
        trainer.train()


if __name__ == "__main__":
    main()
