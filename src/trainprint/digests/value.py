"""Defines a digest's format, and locates the changed element from two digests. It does not import torch.

Over the tensor's logical bytes, read as little-endian 32-bit words `w[i]`, the value holds four 64-bit numbers: the
sums of `w[i]`, of `i * w[i]` and of `weight(i) * w[i]`, and the XOR of the even words (low half) and of the odd words
(high half). All of this is a stored format, and never changes.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trainprint.core.places import MIN_ELEMENTS_FOR_A_FLIP, Flip

DIGEST_BYTES = 32
BLOCK_WORDS = 1024
SPLITMIX_STEP = 0x9E3779B97F4A7C15
SPLITMIX_FIRST = 0xBF58476D1CE4E5B9
SPLITMIX_SECOND = 0x94D049BB133111EB

_MODULUS = 1 << 64
_WORD_MASK = (1 << 32) - 1
_MAX_CANDIDATES = 1 << 16
_ITEM_BYTES = {
    name: size
    for size, names in {
        1: "bool int8 uint8 qint8 quint8 bits8 bits1x8 bits2x4 bits4x2",
        2: "int16 uint16 float16 bfloat16 bits16",
        4: "int32 uint32 float32 complex32 qint32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
} | {f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)}


@dataclass(frozen=True)
class Digest:
    """A bit-exact checksum of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    value: bytes

    def __repr__(self) -> str:
        return f"Digest({self.dtype}{list(self.shape)} {self.value.hex()})"


@dataclass(frozen=True)
class Location:
    """Where two tensors differ. `index` is set if exactly one element changed, and `bit` if exactly one bit did."""

    index: list[int] | None = None
    bit: int | None = None


def splitmix64(number: int) -> int:
    """Return output `number`, counted from 0, of the SplitMix64 generator with seed 0."""
    mixed = (number + 1) * SPLITMIX_STEP % _MODULUS
    mixed = (mixed ^ mixed >> 30) * SPLITMIX_FIRST % _MODULUS
    mixed = (mixed ^ mixed >> 27) * SPLITMIX_SECOND % _MODULUS
    return mixed ^ mixed >> 31


def word_key(place: int) -> int:
    """Return the odd 32-bit key of a word's position in its block."""
    return splitmix64(place) >> 32 | 1


def block_key(block: int) -> int:
    """Return the odd 64-bit key of a block."""
    return splitmix64(BLOCK_WORDS + block) | 1


def element_bytes(dtype: str) -> int | None:
    """Return the size of one element, or None if the digested bytes are not simply the elements in order."""
    return 1 if dtype.startswith(("float8_", "float4_")) else _ITEM_BYTES.get(dtype)


def locate(expected: Digest, actual: Digest) -> Location:
    """Find the one element, and the one bit, by which two tensors differ, as far as their digests prove it."""
    item_bytes = element_bytes(expected.dtype)
    if item_bytes is None or (expected.dtype, tuple(expected.shape)) != (actual.dtype, tuple(actual.shape)):
        return Location()
    before, after = struct.unpack("<4Q", expected.value), struct.unpack("<4Q", actual.value)
    plain, indexed, keyed = (_signed(new - old) for old, new in zip(before[:3], after[:3], strict=True))
    flipped = before[3] ^ after[3]
    elements = math.prod(expected.shape)
    pairs = list(_pairs_that_explain(plain, indexed, keyed, flipped, (elements * item_bytes + 7) // 8))
    if len(pairs) != 1:
        return Location()
    lowest = pairs[0] * 64 + (flipped & -flipped).bit_length() - 1
    highest = pairs[0] * 64 + flipped.bit_length() - 1
    element, bit = divmod(lowest, item_bytes * 8)
    if highest // (item_bytes * 8) != element or element >= elements:
        return Location()
    return Location(_unravel(element, expected.shape), bit if lowest == highest else None)


def classify_flip(digest: Digest, location: Location) -> Flip | None:
    """Return None unless exactly one bit of one element differs."""
    if location.bit is None:
        return None
    if "float" not in digest.dtype or math.prod(digest.shape) < MIN_ELEMENTS_FOR_A_FLIP:
        return Flip.WEAK
    if location.bit > 0:
        return Flip.CLEAR
    return Flip.LOWEST_BIT if digest.dtype in ("float32", "float64") else Flip.WEAK


def _pairs_that_explain(plain: int, indexed: int, keyed: int, flipped: int, pairs: int) -> Iterator[int]:
    """Yield each p for which a change to the words 2p and 2p + 1 alone explains all four differences."""
    low_bits, high_bits = flipped & _WORD_MASK, flipped >> 32
    if not flipped or abs(plain) > low_bits + high_bits:
        return
    for pair in _candidate_pairs(plain, indexed, low_bits, high_bits, pairs):
        high = _signed(indexed - 2 * pair * plain)
        low = plain - high
        if _is_made_by_flipping(low, low_bits) and _is_made_by_flipping(high, high_bits):
            block, place = divmod(2 * pair, BLOCK_WORDS)
            if _signed((low * word_key(place) + high * word_key(place + 1)) * block_key(block)) == keyed:
                yield pair


def _candidate_pairs(plain: int, indexed: int, low_bits: int, high_bits: int, pairs: int) -> Iterable[int]:
    """Solves `indexed = 2 * pair * plain + high` for every change `high` that the odd word can have made."""
    if plain == 0:
        return range(pairs if pairs <= _MAX_CANDIDATES and low_bits and high_bits else 0)
    if pairs <= 1 << 28:  # Up to here `indexed` has not wrapped, so it brackets the pair.
        first, last = sorted((indexed + bound) // (2 * plain) for bound in (-high_bits, high_bits))
        bracket = range(max(first, 0), min(last + 1, pairs))
        if len(bracket) <= _MAX_CANDIDATES:
            return bracket
    if 1 << min(low_bits.bit_count(), high_bits.bit_count()) > _MAX_CANDIDATES:
        return ()
    if high_bits.bit_count() <= low_bits.bit_count():
        highs = _changes(high_bits)
    else:
        highs = [plain - low for low in _changes(low_bits)]
    twos = 2 * plain & -2 * plain
    period = _MODULUS // twos
    inverse = pow(2 * plain // twos, -1, period)
    firsts = {(indexed - high) // twos * inverse % period for high in highs if (indexed - high) % twos == 0}
    return (pair for first in firsts for pair in range(first, pairs, period))


def _changes(bits: int) -> list[int]:
    """List every amount by which flipping exactly these bits can change a word."""
    changes = [0]
    for bit in (1 << place for place in range(32) if bits >> place & 1):
        changes = [change + step for change in changes for step in (bit, -bit)]
    return changes


def _is_made_by_flipping(change: int, bits: int) -> bool:
    risen, odd = divmod(change + bits, 2)
    return not odd and risen & ~bits == 0


def _signed(number: int) -> int:
    return (number + _MODULUS // 2) % _MODULUS - _MODULUS // 2


def _unravel(element: int, shape: tuple[int, ...]) -> list[int]:
    index = []
    for size in reversed(shape):
        element, position = divmod(element, size)
        index.append(position)
    return index[::-1]
