"""The same job as a `LightningModule`."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F

from benchmarks.harness import Bench, Stopwatch
from benchmarks.sides.workload import LOG_STEPS, Setup, Workload, half_precision

if not find_spec("lightning"):
    raise SystemExit("The benchmarks need Lightning: pip install -e '.[bench]'")

import lightning as L
from lightning.pytorch.loggers import CSVLogger


class Classifier(L.LightningModule):
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, tuned: bool) -> None:
        super().__init__()
        self.model, self.optimizer, self.tuned = model, optimizer, tuned

    def forward(self, inputs):
        if self.tuned and inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        return self.model(inputs)

    def training_step(self, batch, _):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return self.optimizer


class Ticks(L.Callback):
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch

    def on_train_batch_end(self, *_):
        self.watch.tick()


def seconds(bench: Bench, work: Workload, setup: Setup) -> float:
    watch = Stopwatch(bench, work.warmup, work.steps)
    with bench.folder() as folder:
        trainer = L.Trainer(
            accelerator=bench.device,
            devices=1,
            precision={None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}[half_precision(bench)],
            max_steps=work.warmup + work.steps,
            log_every_n_steps=LOG_STEPS,
            default_root_dir=folder,
            logger=CSVLogger(folder) if setup.tuned else True,
            enable_progress_bar=not setup.tuned,
            enable_checkpointing=work.val is not None,
            num_sanity_val_steps=0,
            limit_val_batches=1.0 if work.val else 0,
            callbacks=[Ticks(watch)],
        )
        module = Classifier(*work.build(bench, setup), setup.tuned)
        trainer.fit(module, work.train(setup), work.val and work.val(setup))
    return watch.seconds
