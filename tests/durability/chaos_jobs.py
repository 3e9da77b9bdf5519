"""The jobs that `make chaos` kills. Each writes its files into the working directory, and returns its overrides."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.chat import support as chat_support
from tests.durability.jobs import NOISY
from tests.vision import making

_OFTEN = ["eval_interval=4ba", "checkpoint.interval=2ba", "log_interval=2ba", "accelerator=cpu"]


def _toy():
    return [*NOISY, "max_duration=5ep", *_OFTEN]


def _sharded():
    return [*_toy(), "devices=2", "strategy=fsdp"]


def _chat():
    """LoRA with dropout, in microbatches. It writes a reply at each evaluation."""
    chat_support.save_model(Path("tiny"))
    rows = [{"messages": messages} for messages in chat_support.dialogues()]
    splits = {"train": rows[:8], "val": rows[8:10], "test": rows[10:]}
    files = [f"data.{split}={chat_support.write_rows(f'{split}.jsonl', part)}" for split, part in splits.items()]
    model = ["model.name=./tiny", "model.lora.dropout=0.1", "task.generation.max_new_tokens=4"]
    return ["+recipe=chat_sft", *files, *model, "batch_size=3", "microbatch_size=2", "max_duration=4ep", *_OFTEN]


def _detection():
    """A Faster R-CNN, which samples its proposals, on augmented photos."""
    proposals = "+model.options={rpn_post_nms_top_n_train:24,rpn_post_nms_top_n_test:8,box_batch_size_per_image:26}"
    model = [*making.TINY_MODEL, "model.name=faster_rcnn", "model.channels=32", proposals]
    return ["+recipe=detection", f"data.root={making.yolo()}", *model, "batch_size=5", "max_duration=3ep", *_OFTEN]


class ChaosJob(NamedTuple):
    make: Callable[[], list[str]]
    libraries: tuple[str, ...] = ()
    """Slow imports, which are made once for all of the job's processes."""
    victims: tuple[str, ...] = ("the command",)
    """What a kill may be sent to."""


JOBS = {
    "toy": ChaosJob(_toy),
    "chat": ChaosJob(_chat, ("transformers.models.llama.modeling_llama", "peft")),
    "detection": ChaosJob(_detection, ("torchvision", "timm", "torchmetrics", "faster_coco_eval")),
    "sharded": ChaosJob(_sharded, victims=("the command", "one rank", "every process")),
}
