"""Plain text for a language model, cut into windows of characters."""

import codecs
import hashlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from trainctl.core.batch import Batch
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.core.schema import Count, PositiveInt, Range
from trainctl.core.task import IGNORE_INDEX
from trainctl.data.io.encoding import encoding_of
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

MAX_BYTES = 2**30
_CHUNK = 2**22  # characters encoded at a time, so that the intermediate 32-bit arrays stay small


class CharacterCorpus(DataModule):
    """A data module of character windows. A sample is `(tokens, targets)`, where each target is the next token.

    With `streams`, the training text is cut into that many consecutive parts, and each batch holds the next window
    of every part. Training samples are then `(tokens, targets, stream, continues)`.

    The arguments are those of `text_corpus`.
    """

    def __init__(
        self,
        train: Path | str,
        val: Path | str | None = None,
        test: Path | str | None = None,
        val_fraction: Annotated[float, Range(0, 0.9)] | None = 0.05,
        sequence_length: PositiveInt = 128,
        streams: PositiveInt | None = None,
        eval_context: Count = 0,
        encoding: str | None = None,
    ) -> None:
        self.train = train
        self.val = val
        self.test = test
        self.val_fraction = val_fraction
        self.sequence_length = sequence_length
        self.streams = streams
        self.eval_context = eval_context
        self.encoding = encoding

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        """Read the texts, build the vocabulary or reuse the trained one, and cut each split into windows."""
        if trained and trained.preprocessing.get("type") != "characters":
            raise InputError("The model was not trained on characters, so it cannot be evaluated on this text.")
        # Evaluating a model on separate files does not need the training text.
        skips_train = trained and self.val and not self.evaluates_train
        files = {"train": None if skips_train else self.train, "val": self.val, "test": self.test}
        texts = {name: _read(Path(path), f"data.{name}", self.encoding) for name, path in files.items() if path}
        if self.val is None and self.val_fraction:
            held = max(2, round(self.val_fraction * len(texts["train"])))
            texts["val"] = texts["train"][-held:]
            texts["train"] = texts["train"][:-held]
            log.info(f"Holding out the last {held:,} characters of the training text for validation.")
        vocabulary = trained.preprocessing["vocabulary"] if trained else "".join(sorted(set(texts["train"])))

        self.datasets = {}
        self._report_lines = []
        fingerprint = None
        fingerprints: dict[str, Any] = {}
        for name in files:
            if name not in texts:
                continue
            text = texts.pop(name)
            tokens = encode(text, vocabulary)
            self.datasets[name] = self._training_windows(tokens) if name == "train" else self._eval_windows(tokens)
            self._report_lines.append(f"{name}: {len(tokens):,} characters in {len(self.datasets[name]):,} windows")
            fingerprints[name] = hashlib.sha256(tokens.numpy().data).hexdigest()[:16]
            if name == "train":
                digest = hashlib.sha256(vocabulary.encode())
                digest.update(tokens.numpy().data)
                fingerprint = digest.hexdigest()[:16]
            if unknown := int((tokens == len(vocabulary)).sum()):
                examples = abridge(map(repr, sorted(set(text) - set(vocabulary))))
                log.warning(f"The {name} text has {unknown:,} characters that are not in the vocabulary: {examples}.")
        self.info = DataInfo(
            input_shape=[self.sequence_length],
            preprocessing={"type": "characters", "vocabulary": vocabulary},
            sizes={name: len(dataset) for name, dataset in self.datasets.items()},
            fingerprint=fingerprint,
            fingerprints=fingerprints,
            holds_out=self.val is None and bool(self.val_fraction),
            extra={"vocab_size": len(vocabulary) + 1, "streams": self.streams},
        )

    def order(self, epoch: int, rng: np.random.Generator) -> np.ndarray | None:
        """Keep the windows in order with `streams`, and otherwise leave the shuffling to the engine."""
        return np.arange(len(self.datasets["train"])) if self.streams else None

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        return batch[0].long(), batch[1].long(), *batch[2:]

    def report(self) -> list[str]:
        vocabulary = self.info.preprocessing["vocabulary"]
        shown = repr(vocabulary[:200])
        if len(vocabulary) > 200:
            shown += "..."
        return [*self._report_lines, f"vocabulary: {len(vocabulary):,} characters, {shown}"]

    def _training_windows(self, tokens: torch.Tensor) -> TensorDataset:
        """Cut the tokens into consecutive windows, dropping a remainder that does not fill one in every stream."""
        streams = self.streams or 1
        length = self.sequence_length
        steps = (len(tokens) - 1) // (streams * length)
        if steps < 1:
            raise InputError(
                f"'data.train' leaves {len(tokens):,} characters to train on, but one step needs "
                f"{streams * length + 1:,}. Lower {'batch_size or ' if self.streams else ''}data.sequence_length."
            )
        windows = tokens.unfold(0, length + 1, length)[: streams * steps]
        if not self.streams:
            return TensorDataset(windows[:, :-1], windows[:, 1:])
        windows = windows.unflatten(0, (streams, steps)).transpose(0, 1).flatten(0, 1)
        index = torch.arange(streams * steps)
        return TensorDataset(windows[:, :-1], windows[:, 1:], index % streams, index >= streams)

    def _eval_windows(self, tokens: torch.Tensor) -> TensorDataset:
        """Cut the tokens into windows in which each token but the first is a target exactly once.

        The windows overlap, so that a target has `eval_context` tokens before it.
        """
        stride = self.sequence_length
        context = self.eval_context
        count = max(1, math.ceil((len(tokens) - context - 1) / stride))
        padded = F.pad(tokens, (0, context + count * stride + 1 - len(tokens)), value=IGNORE_INDEX)
        windows = padded.unfold(0, context + stride + 1, stride)
        targets = windows[:, 1:].clone(memory_format=torch.contiguous_format)
        targets[1:, :context] = IGNORE_INDEX
        return TensorDataset(windows[:, :-1].clamp(min=0), targets)


def encode(text: str, vocabulary: str) -> torch.Tensor:
    """Return each character's index in `vocabulary`, or `len(vocabulary)` for an unknown one."""
    table = np.full(sys.maxunicode + 1, len(vocabulary), np.int16 if len(vocabulary) < 2**15 else np.int32)
    table[[ord(character) for character in vocabulary]] = range(len(vocabulary))
    return torch.from_numpy(np.concatenate([table[:0], *(table[points] for points in _code_points(text))]))


def _code_points(text: str) -> Iterator[Any]:
    for start in range(0, len(text), _CHUNK):
        yield np.frombuffer(text[start : start + _CHUNK].encode("utf-32-le", "surrogatepass"), "<u4")


def _read(path: Path, key: str, encoding: str | None) -> str:
    """Read a text file, with every kind of line ending as a newline and no byte order mark."""
    try:
        if not path.is_file():
            raise InputError(f"'{key}': {path} {'is not a file' if path.exists() else 'does not exist'}.")
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise InputError(f"'{key}': {path} has {size:,} bytes. The text is held in memory, up to {MAX_BYTES:,}.")
        encoding = codecs.lookup(encoding or encoding_of(path)).name
        text = path.read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"'data.encoding': there is no text encoding '{encoding}'. Try utf-8 or cp1252.") from None
    except UnicodeError as error:
        where = f", at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
        raise InputError(f"{path} is not {encoding} text{where}. Save it as UTF-8, or set data.encoding.") from None
    except OSError as error:
        raise InputError(f"'{key}': cannot read {path}: {cause(error)}.") from None
    if "\0" in text:
        raise InputError(f"{path} has zero bytes in it, so it is not plain {encoding} text. Save it as UTF-8.")
    if len(text) < 2:
        raise InputError(f"'{key}': {path} is empty, or has one character.")
    return text
