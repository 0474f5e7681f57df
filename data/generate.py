"""Writes the sample data beside this file: `python data/generate.py`.

Only `random()` is drawn from, since Python keeps its sequence the same from version to version.
"""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import TypeVar

Item = TypeVar("Item")

_NOUNS = ("baker", "cat", "doctor", "farmer", "goat", "judge", "pilot", "poet", "robot", "sailor", "singer", "tiger")
_VERBS = ("admire", "call", "follow", "greet", "help", "paint", "trust", "visit")
_ADJECTIVES = ("brave", "clever", "old", "quiet", "tall", "young")
_ENDINGS = (" today", " at night", " in the garden", ", of course")


def _pick(random: Random, items: Sequence[Item]) -> Item:
    return items[int(random.random() * len(items))]


def _clause(random: Random, in_order: bool) -> str:
    subject, target = _pick(random, _NOUNS), _pick(random, _NOUNS)
    verb, adjective = _pick(random, _VERBS) + "s", _pick(random, _ADJECTIVES)
    if in_order:
        return f"the {adjective} {subject} {verb} the {target}"
    return _pick(
        random, (f"{subject} the {adjective} the {target} {verb}", f"{verb} {subject} the {adjective} {target} the")
    )


def _sentence(random: Random) -> str:
    """A sentence is acceptable (1) when the words of its clauses are in order."""
    acceptable = random.random() < 0.5
    first, second, third = (_clause(random, acceptable) for _ in range(3))
    return f"{first.capitalize()}, {second}, and {third}{_pick(random, _ENDINGS)}.\t{acceptable:d}"


def _impression(random: Random) -> str:
    """A line in Criteo's layout. Clicks follow the first two dense values and the id in slot 1."""
    dense = [random.random() for _ in range(13)]
    ids = [slot * 30 + _pick(random, range(4 + slot % 5)) for slot in range(1, 27)]
    clicked = dense[0] - dense[1] + 2 * (ids[0] % 2) + random.random() > 1.5
    tokens = [f"click:{clicked:d}", *(f"dense_feature:{value:.2f}" for value in dense)]
    for slot, feature in enumerate(ids, start=1):
        repeats = 1 if slot < 25 else _pick(random, (0, 1, 2))
        tokens += [f"{slot}:{feature + extra}" for extra in range(repeats)]
    return " ".join(tokens)


def generate() -> dict[str, str]:
    """The text of each file, by its name."""
    random = Random(0)
    files = {}
    for split, count in (("train", 384), ("eval", 64)):
        files[f"sentences-{split}.tsv"] = ["sentence\tlabel", *(_sentence(random) for _ in range(count))]
    for split, count in (("train", 256), ("eval", 64)):
        files[f"clicks-{split}.txt"] = [_impression(random) for _ in range(count)]
    return {name: "\n".join(lines) + "\n" for name, lines in files.items()}


if __name__ == "__main__":
    for name, text in generate().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8", newline="\n")
