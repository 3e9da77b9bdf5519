"""Loggers, which record metrics, images and text."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "CSVLogger": "csv",
        "MLflowLogger": "mlflow.logger",
        "TensorBoardLogger": "tensorboard.logger",
        "WandbLogger": "wandb.logger",
    },
)
