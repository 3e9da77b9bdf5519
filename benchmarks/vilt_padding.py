"""How much faster a training step of `vilt_food101` is without padding every title to 512 tokens.

    python benchmarks/vilt_padding.py [--samples 2] [--repeats 3] [--device cuda]

The model is the recipe's, ViLT-B/32 with input-level prompts and a frozen backbone. Its weights are random, which
costs the same. Both kinds of step are timed in turn, in one process, and the best time of each counts.
"""

import argparse
import time

import torch
import torch.nn.functional as F

from trainctl.core.info import DataInfo
from trainctl.models import Vilt

VOCABULARY, CLASSES, MAX_LENGTH = 30522, 101, 512
LONGEST = 50  # the median, over batches of 256 UPMC Food-101 test titles, of the longest in tokens


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=2, help="in one pass")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--longest", type=int, default=LONGEST, help="tokens in the batch's longest title")
    parser.add_argument("--image", type=int, nargs=2, default=(384, 512), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    torch.manual_seed(0)
    known = {"type": "image_text", "tokenizer": {"vocab_size": VOCABULARY}, "max_length": MAX_LENGTH, "channels": 3}
    shape, info = {"num_hidden_layers": options.layers}, DataInfo(preprocessing=known)
    model = Vilt(CLASSES, None, options=shape, prompt_layers=min(6, options.layers), data_info=info).to(options.device)
    model.backbone.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)

    with torch.device(options.device):
        ids = torch.randint(VOCABULARY, (options.samples, options.longest))
        texts = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        rest = {"pixel_values": torch.randn(options.samples, 3, *options.image), "missing": torch.arange(len(ids)) % 3}
        labels = torch.randint(CLASSES, (options.samples,))
    padded = {name: F.pad(part, (0, MAX_LENGTH - options.longest)) for name, part in texts.items()}

    def logits(pad: bool) -> torch.Tensor:
        model.backbone.drop_padding = not pad
        return model(**(padded if pad else texts), **rest)

    def step(pad: bool) -> float:
        start = time.perf_counter()
        with torch.autocast(ids.device.type, enabled=ids.is_cuda):
            loss = F.cross_entropy(logits(pad), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        return time.perf_counter() - start

    model.eval()
    with torch.no_grad():
        difference = (logits(True) - logits(False)).abs().max().item()
    model.train()
    slow, fast = map(min, zip(*((step(True), step(False)) for _ in range(options.repeats)), strict=True))
    print(f"{options.samples} samples of {options.image[0]}x{options.image[1]}, threads: {torch.get_num_threads()}")
    print(f"padded to {MAX_LENGTH} tokens: {slow:.3f} s a step")
    print(f"padded to the longest, {options.longest}: {fast:.3f} s a step")
    print(f"speed-up: {slow / fast:.2f}x")
    print(f"largest difference of logits: {difference:.1e}")
    if not difference <= 1e-4:
        raise SystemExit("The logits differ by more than 1e-4.")


if __name__ == "__main__":
    main()
