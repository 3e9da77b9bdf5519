"""Data modules."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "BoxFolder": "boxes.module",
        "MaskFolder": "masks.module",
        "CIFAR10": "datasets.cifar",
        "CIFAR100": "datasets.cifar",
        "ClassFolders": "datasets.class_folders",
        "Dialogues": "chat.module",
        "FashionMNIST": "datasets.fashion_mnist",
        "FashionSample": "datasets.fashion_mnist",
        "Food101": "datasets.food101",
        "HFDataset": "datasets.hf_dataset",
        "ImageFolder": "datasets.image_folder",
        "ImageTable": "datasets.table",
        "ImageTextTable": "image_text.table",
        "Preferences": "chat.module",
        "Table": "tabular.module",
        "text_corpus": "text.corpus",
        "TextTable": "datasets.table",
        "TorchDataset": "datasets.torch_dataset",
        "WebDataset": "shards.module",
        "HatefulMemes": "image_text.hateful_memes",
        "MMIMDb": "image_text.mmimdb",
        "Captions": "captions.module",
        "ImagePairs": "image_pairs.module",
        "Questions": "questions.module",
        "ViltRandAugment": "image_text.randaugment",
        "UPMCFood101": "image_text.upmc_food101",
    },
)
