"""What to compute from a batch: the loss, the metrics and the prediction."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "Classification": "classification",
        "GAN": "gan",
        "MultiLabel": "multilabel",
        "RecurrentLanguageModeling": "recurrent",
        "Regression": "regression",
        "Supervised": "supervised",
    },
)
