"""How much faster `task=retrieval` scores all pairs than a plain loop over `ViltForImageAndTextRetrieval`.

    python benchmarks/vilt_retrieval.py [--images 2] [--captions 64] [--repeats 2] [--device cuda]

The model is ViLT-B/32 with random weights, which cost the same. The plain loop takes one image at a time with batches
of captions, which are padded to 40 tokens as in the original, or else only to the longest of their batch. The ways are
timed in turn, in one process, and the best time of each counts. Decoding the images is left out.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from trainctl.core.info import DataInfo
from trainctl.models import ViltForRetrieval
from trainctl.tasks.retrieval.gallery import Gallery

VOCABULARY = 30522
MAX_LENGTH = 40
MEAN_LENGTH = 13.5  # with the spread below, about that of COCO's captions in BERT's tokens
LENGTH_SPREAD = 2.5


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=2)
    parser.add_argument("--captions", type=int, default=64)
    parser.add_argument("--batch", type=int, default=64, help="captions in a pass of the plain loop")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--image", type=int, nargs=2, default=(384, 512), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine and one thread")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = arguments()
    device = torch.device(options.device)
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    known = {"type": "image_caption", "tokenizer": {"vocab_size": VOCABULARY}, "max_length": MAX_LENGTH, "channels": 3}
    info = DataInfo(preprocessing=known)
    shape = {"num_hidden_layers": options.layers}
    ours = ViltForRetrieval(pretrained=None, options=shape, prompts="none", data_info=info)
    theirs = ours.to_hugging_face(info)[0].to(device).eval()
    ours.to(device).eval()
    lengths = rng.normal(MEAN_LENGTH, LENGTH_SPREAD, options.captions).round().clip(8, MAX_LENGTH)
    captions = [rng.integers(1, VOCABULARY, int(length)).tolist() for length in lengths]
    images = torch.randn(options.images, 1, 3, *options.image, device=device)

    def trainctl() -> torch.Tensor:
        gallery = Gallery(ours, captions, device)
        return torch.stack([gallery.scores(ours.backbone.embed_image(image, None)) for image in images])

    def plain(length: int | None) -> torch.Tensor:
        batches = []
        for start in range(0, len(captions), options.batch):
            ids = pad_sequence(list(map(torch.tensor, captions[start : start + options.batch])), batch_first=True)
            batches.append(torch.nn.functional.pad(ids, (0, length - ids.shape[1] if length else 0)).to(device))
        scores = [
            theirs(input_ids=ids, attention_mask=(ids != 0).long(), pixel_values=image.expand(len(ids), -1, -1, -1))
            for image in images
            for ids in batches
        ]
        return torch.cat([output.logits for output in scores]).view(len(images), -1)

    ways: dict[str, Callable[[], torch.Tensor]] = {
        "trainctl": trainctl,
        "plain loop, padded to 40": partial(plain, MAX_LENGTH),
        "plain loop, padded to the longest": partial(plain, None),
    }
    seconds = dict.fromkeys(ways, float("inf"))
    scores = {}
    for _ in range(options.repeats):
        for name, way in ways.items():
            start = clock()
            with torch.autocast(device.type, enabled=device.type == "cuda"):
                scores[name] = way().float().cpu()
            seconds[name] = min(seconds[name], clock() - start)

    pairs = options.images * options.captions
    print(f"{pairs} pairs, images of {options.image[0]}x{options.image[1]}, threads: {torch.get_num_threads()}")
    for name, taken in seconds.items():
        print(f"{name}: {pairs / taken:.2f} pairs a second, {taken / seconds['trainctl']:.2f} times trainctl's time")
    difference = max((scores["trainctl"] - other).abs().max().item() for other in scores.values())
    print(f"largest difference of scores: {difference:.1e}")
    if device.type == "cpu" and not difference <= 1e-4:
        raise SystemExit("The scores differ by more than 1e-4.")


if __name__ == "__main__":
    main()
