"""trainctl's quickstart as a Lightning script, which exits after its first step.

python lightning_quickstart.py FOLDER_OF_THE_SAMPLE ACCELERATOR tutorial|tuned
"""

import lzma
import os
import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def split(folder: Path, name: str) -> TensorDataset:
    def read(file: str, header: int) -> torch.Tensor:
        return torch.frombuffer(bytearray(lzma.decompress((folder / file).read_bytes())[header:]), dtype=torch.uint8)

    images = read(f"{name}-images-idx3-ubyte.xz", 16).view(-1, 1, 28, 28)
    return TensorDataset((images / 255 - 0.286) / 0.353, read(f"{name}-labels-idx1-ubyte.xz", 8).long())


def block(inputs: int, outputs: int, pool: bool) -> list[nn.Module]:
    pooling = [nn.MaxPool2d(2)] if pool else []
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *pooling, nn.BatchNorm2d(outputs), nn.ReLU()]


class Quickstart(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        features = [*block(1, 16, True), *block(16, 32, True), *block(32, 64, False), nn.AdaptiveAvgPool2d(4)]
        self.model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 16, 10))

    def training_step(self, batch, _):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("val_accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.003)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return [optimizer], [schedule]

    def on_train_batch_end(self, *_):
        next(self.parameters()).sum().item()  # waits for the device
        print("stepped", flush=True)
        os._exit(0)


if __name__ == "__main__":
    folder, accelerator, tuned = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "tuned"
    lean = {"num_sanity_val_steps": 0, "enable_model_summary": False, "enable_progress_bar": False} if tuned else {}
    loggers = [CSVLogger("logs"), TensorBoardLogger("logs")]
    trainer = L.Trainer(accelerator=accelerator, devices=1, max_epochs=10, logger=loggers, **lean)
    train, val = DataLoader(split(folder, "train"), 64, shuffle=True), DataLoader(split(folder, "t10k"), 64)
    trainer.fit(Quickstart(), train, val)
