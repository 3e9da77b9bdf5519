"""The baseline for time to accuracy: ResNet-20 with one-cycle SGD, as a Lightning tutorial writes it.

python -m benchmarks.scripts.lightning_resnet20 FOLDER ACCELERATOR WORKERS EPOCHS
"""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks.cifar import PillowCifar
from trainctl.models import CifarResNet

BATCH = 128


class Baseline(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = CifarResNet(10)

    def training_step(self, batch, _):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


if __name__ == "__main__":
    folder, accelerator, workers, epochs = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    L.seed_everything(0)
    gpu = {"precision": "bf16-mixed", "benchmark": True} if accelerator == "cuda" else {}
    once = {"check_val_every_n_epoch": epochs, "num_sanity_val_steps": 0}  # as the recipe, it scores only at the end
    trainer = L.Trainer(accelerator=accelerator, devices=1, max_epochs=epochs, **once, **gpu)
    train = DataLoader(PillowCifar(folder, "train"), BATCH, shuffle=True, num_workers=workers)
    trainer.fit(Baseline(), train, DataLoader(PillowCifar(folder, "test"), BATCH, num_workers=workers))
    print(f"\n{float(trainer.callback_metrics['accuracy'])}")
