"""Turns labelled sentences into padded token ids."""

import re
import unicodedata
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainprint.core.errors import UsageError
from trainprint.core.text import quote
from trainprint.datasets.columns import Column, Example, find_examples
from trainprint.datasets.grids import Grid, read_grid
from trainprint.datasets.prepared import PADDING_ID, UNKNOWN_ID, Description, fixed_size_lists, with_description

MAX_CLASSES = 10_000
MAX_TOKENS = 2**30
"""Rows times `seq_len`."""

# Double quotes are not tokens, because spreadsheets add and drop them, and that must not change a fingerprint.
_TOKEN = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\w+(?:-\w+)*|[^\w\s\"]")
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u201e", '\'\'"""', "\u200b\u00ad")


def tokenize(text: str, limit: int) -> list[str]:
    """Return the first `limit` words, contractions ("do", "n't") and punctuation marks."""
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION)
    return [match[0] for match in islice(_TOKEN.finditer(text), limit)]


def prepare_sentences(
    files: dict[str, Path], name: str, *, text_column: Column, label_column: Column, seq_len: int
) -> pa.Table:
    """Build the table. `files` maps each split to its file, and starts with "train", which defines the vocabulary."""
    vocabulary: dict[str, int] = {}
    classes: dict[int | str, int] = {}
    parts = []
    for split, path in files.items():
        grid = read_grid(path)
        examples = find_examples(grid, text_column, label_column)
        if len(examples) * seq_len > MAX_TOKENS:
            raise UsageError(f"{path}: {len(examples):,} rows of {seq_len:,} tokens exceed the {MAX_TOKENS:,} limit.")
        if split == "train":
            classes = _number_classes(path, examples)
        tokens = _encode(grid, examples, vocabulary, seq_len, add_words=split == "train")
        columns = {
            "split": pa.repeat(split, len(examples)),
            "label": pa.array([_class_of(grid, example, classes) for example in examples], pa.int64()),
            "tokens": fixed_size_lists(tokens),
            "length": pa.array((tokens != PADDING_ID).sum(axis=1), pa.int32()),
        }
        parts.append(pa.table(columns))
    description = Description(name, [str(label) for label in classes], UNKNOWN_ID + 1 + len(vocabulary))
    return with_description(pa.concat_tables(parts), description)


def _number_classes(path: Path, examples: list[Example]) -> dict[int | str, int]:
    # Classes are sorted as the file first spells them, so a file in any one normal form keeps its stored hash.
    labels = sorted({_class_key(example.label): example.label for example in reversed(examples)}.values())
    if not 2 <= len(labels) <= MAX_CLASSES:
        found = f"every label is {quote(str(labels[0]))}" if len(labels) == 1 else f"{len(labels):,} different labels"
        raise UsageError(f"{path}: {found}; training takes 2 to {MAX_CLASSES:,} classes. Is data.label_column right?")
    if len(labels) > max(20, 0.9 * len(examples)):
        raise UsageError(f"{path}: nearly every row has a label of its own, as ids do. Is data.label_column right?")
    return {_class_key(label): number for number, label in enumerate(labels)}


def _class_key(label: int | str) -> int | str:
    """Make labels equal that differ only in Unicode normal form, such as an accent that is composed or separate."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _class_of(grid: Grid, example: Example, classes: dict[int | str, int]) -> int:
    if (key := _class_key(example.label)) not in classes:
        known = ", ".join(quote(str(label)) for label in islice(classes, 10))
        cause = f"the label {quote(str(example.label))} is not in the training set, which has {known}."
        raise grid.error(example.row, cause)
    return classes[key]


def _encode(
    grid: Grid, examples: list[Example], vocabulary: dict[str, int], seq_len: int, *, add_words: bool
) -> np.ndarray:
    tokens = np.full((len(examples), seq_len), PADDING_ID, np.int32)
    for index, example in enumerate(examples):
        words = tokenize(example.text, seq_len)
        if not words:
            raise grid.error(example.row, "the sentence has no words.")
        if add_words:
            for word in words:
                vocabulary.setdefault(word, UNKNOWN_ID + 1 + len(vocabulary))
        tokens[index, : len(words)] = [vocabulary.get(word, UNKNOWN_ID) for word in words]
    return tokens
