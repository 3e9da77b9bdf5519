"""Where metrics are recorded."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "CSVLogger": "csv_file",
        "TensorBoardLogger": "tensorboard_events",
        "WandbLogger": "wandb_logger",
    },
)
