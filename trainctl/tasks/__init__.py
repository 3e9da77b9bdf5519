"""What to compute from a batch: the loss, the metrics and the prediction."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "Classification": "classification",
        "GAN": "gan",
        "LanguageModeling": "language_modeling",
        "MultiLabel": "multilabel",
        "RecurrentLanguageModeling": "recurrent",
        "Regression": "regression",
        "Supervised": "supervised",
        "ImageTextMatching": "pretraining.objectives",
        "MaskedLanguage": "pretraining.objectives",
        "Objective": "pretraining.objectives",
        "Pretraining": "pretraining.task",
        "SamplesF1": "samples_f1",
    },
)
