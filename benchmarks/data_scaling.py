"""Preparing ten times a corpus, against once: `python -m benchmarks.data_scaling [FILE]`.

FILE is a TSV, CSV or JSON Lines file of labelled sentences. Without it, the sample is repeated to CoLA's size.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.ratios import interleaved, ratio, spread
from trainprint.data.generate import generate
from trainprint.datasets.prepare import DataRequest, content_hash, prepare


def prepare_and_hash(path: Path) -> int:
    table = prepare(DataRequest("sentences", path))
    content_hash(table)
    return table.num_rows


def main() -> None:
    corpus = Path(sys.argv[1]).read_text("utf-8") if len(sys.argv) > 1 else generate()["sentences-train.tsv"] * 22
    with tempfile.TemporaryDirectory() as folder:
        rivals = {}
        for name, copies in (("once", 1), ("ten times", 10)):
            path = Path(folder, f"{copies}.txt")
            path.write_text((corpus.rstrip("\n") + "\n") * copies, "utf-8")
            rivals[name] = partial(prepare_and_hash, path)
        seconds = interleaved(rivals, rounds=9)
        for name, rival in rivals.items():
            print(f"{name}, {rival():,} sentences: {spread(seconds[name])} s")
    print(f"ten times the corpus takes {ratio(seconds['ten times'], seconds['once'])} times as long")


if __name__ == "__main__":
    main()
