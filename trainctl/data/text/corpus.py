"""Text for a language model."""

from pathlib import Path
from typing import Annotated

from trainctl.core.data import DataModule
from trainctl.core.schema import Count, PositiveInt, Range
from trainctl.data.text.character_corpus import CharacterCorpus
from trainctl.data.text.corpus_files import Layout, is_table
from trainctl.data.text.subword_corpus import SubwordCorpus
from trainctl.utils.errors import InputError


def text_corpus(
    train: Path | str,
    val: Path | str | None = None,
    test: Path | str | None = None,
    val_fraction: Annotated[float, Range(0, 0.9)] | None = 0.05,
    tokenizer: str = "characters",
    sequence_length: PositiveInt = 128,
    streams: PositiveInt | None = None,
    eval_context: Count = 0,
    text_column: str | int = "text",
    prompt_column: str | int = "prompt",
    response_column: str | int = "response",
    prompt_separator: str = "\n",
    encoding: str | None = None,
    split_seed: Count = 0,
    delimiter: str | None = None,
) -> DataModule:
    """`tokenizer` is `characters`, or the name or folder of a Hugging Face tokenizer."""
    files = {split: Path(path) for split, path in (("train", train), ("val", val), ("test", test)) if path}
    if tokenizer == "characters":
        if tables := [path for path in files.values() if is_table(path)]:
            raise InputError(f"{tables[0]} is a table, which needs a Hugging Face tokenizer in 'data.tokenizer'.")
        return CharacterCorpus(train, val, test, val_fraction, sequence_length, streams, eval_context, encoding)
    if streams:
        raise InputError("'data.streams' needs data.tokenizer=characters. Set it to null.")
    layout = Layout(text_column, prompt_column, response_column, encoding, delimiter)
    return SubwordCorpus(
        files, tokenizer, layout, prompt_separator, sequence_length, eval_context, val_fraction, split_seed
    )
