"""Data modules."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "CIFAR10": "cifar",
        "CIFAR100": "cifar",
        "FashionMNIST": "fashion",
        "FashionSample": "fashion",
        "TextCorpus": "text_corpus",
        "TorchDataset": "torch_dataset",
    },
)
