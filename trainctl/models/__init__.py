"""Functions and classes that make an `nn.Module`."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "Airbench": "airbench",
        "CifarResNet": "cifar_resnet",
        "CharLSTM": "char_lstm",
        "DCGAN": "dcgan",
        "SmallText": "small_text",
        "SmallCNN": "small_cnn",
        "Vilt": "vilt.model",
        "ViltForQuestionAnswering": "vilt.heads",
        "ViltForRetrieval": "vilt.heads",
        "ViltForVisualReasoning": "vilt.heads",
        "hf_causal_lm": "hf_text",
        "hf_classifier": "hf_text",
        "smp_model": "smp_models",
        "timm_detector": "timm_detectors",
        "torchvision_detector": "torchvision_detectors",
        "timm_model": "timm_models",
        "torchvision_model": "torchvision_models",
    },
)
