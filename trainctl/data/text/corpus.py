"""The data module for language models, on characters or on subwords."""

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
    """Build the data module for a language model.

    Args:
        train: A text file. With a Hugging Face tokenizer it may also be a folder of `.txt` files, a table of
            documents, or a table of prompts and responses.
        val: The validation text, in any of those forms.
        test: The test text, in any of those forms.
        val_fraction: Without `val`, the fraction to hold out: the end of a text, or pairs chosen by their prompts.
        tokenizer: `characters`, or the name or folder of a Hugging Face tokenizer.
        sequence_length: The number of tokens in a training window, and the most that a prompt and its response keep.
        streams: For a recurrent model on characters, the number of consecutive parts to cut the training text into.
            Each batch holds the next window of every part, so this is the batch size.
        eval_context: The number of earlier tokens that an evaluation window reads before its first target.
        text_column: The name or position of the documents' column in a table.
        prompt_column: The name or position of the prompts' column.
        response_column: The name or position of the responses' column. The default also finds `completion`.
        prompt_separator: The text between a prompt and its response.
        encoding: The files' text encoding, or None to detect it.
        split_seed: The seed that chooses the held-out pairs.
        delimiter: A table's delimiter, as a character or a name such as `tab`, or None to detect it.
    """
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
