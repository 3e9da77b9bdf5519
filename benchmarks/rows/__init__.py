"""The table's rows. Each module has `measure(bench)`, which yields its lines."""

from typing import NamedTuple


class Row(NamedTuple):
    title: str
    cpu_seconds: float | None
    """Its budget on 2 cores: no further round begins that would end past it. None leaves the row to CUDA."""
    cuda_seconds: float


ROWS = {
    "step": Row("Time per step, MLP", 120, 25),
    "cifar_input": Row("CIFAR input", 45, 15),
    "small_cnn": Row("Small CNN, an epoch", 260, 45),
    "resnet50": Row("ResNet-50, steps", 1200, 45),
    "photos": Row("12-megapixel JPEGs", 120, 35),
    "shards": Row("Data in shards", 80, 40),
    "accuracy": Row("Time to accuracy", 1500, 90),
    "startup": Row("Command to first step", 160, 40),
    "checkpoint": Row("Stall per checkpoint", 120, 25),
    "memory": Row("Memory over a long run", 120, 30),
    "sharded_memory": Row("Memory under FSDP, 400M parameters", 400, 5),
    "chat": Row("Chat fine-tuning with LoRA", 1200, 90),
    "segmentation": Row("Segmentation, steps", 160, 30),
    "detection": Row("Detection, steps", 160, 30),
    "waits": Row("Hidden waits for the GPU", None, 20),
    "compiled": Row("`compile=reduce-overhead`", None, 85),
}
