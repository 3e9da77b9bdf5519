"""The built-in tasks. A task computes the loss, the metrics and the predictions of a batch."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "BinaryCrossEntropy": "supervised.binary_cross_entropy",
        "Chat": "chat.supervised",
        "DPO": "chat.dpo",
        "Classification": "supervised.classification",
        "Detection": "detection.task",
        "Segmentation": "segmentation.task",
        "GAN": "gan.task",
        "LanguageModeling": "language_modeling.causal",
        "MultiLabel": "supervised.multilabel",
        "RecurrentLanguageModeling": "language_modeling.recurrent",
        "Regression": "supervised.regression",
        "Supervised": "supervised.base",
        "ImageTextMatching": "image_text_pretraining.objectives",
        "MaskedLanguage": "image_text_pretraining.objectives",
        "MaskedPatchColor": "image_text_pretraining.patches",
        "MaskedPatchState": "image_text_pretraining.patches",
        "QuestionAnswering": "question_answering.task",
        "Retrieval": "retrieval.task",
        "VisualReasoning": "visual_reasoning.task",
        "Objective": "image_text_pretraining.objectives",
        "Pretraining": "image_text_pretraining.task",
        "SamplesF1": "supervised.samples_f1",
    },
)
