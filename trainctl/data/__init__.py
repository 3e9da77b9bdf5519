"""Data modules."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "CIFAR10": "cifar",
        "CIFAR100": "cifar",
        "FashionMNIST": "fashion",
        "FashionSample": "fashion",
        "Food101": "food101",
        "HFDataset": "hf_dataset",
        "ImageFolder": "image_folder",
        "ImageTable": "table_data",
        "ImageTextTable": "pairs.table",
        "text_corpus": "corpus",
        "TextTable": "table_data",
        "TorchDataset": "torch_dataset",
        "HatefulMemes": "pairs.memes",
        "MMIMDb": "pairs.mmimdb",
        "UPMCFood101": "pairs.food",
    },
)
