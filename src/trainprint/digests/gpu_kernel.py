# mypy: allow-untyped-decorators
"""The digest as a Triton kernel. One launch digests many tensors, and leaves the results on the device."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from trainprint.digests import value as digest_value
from trainprint.digests.reference import word_keys

WARPS = 8
_WORDS = tl.constexpr(digest_value.BLOCK_WORDS)
_BLOCK_BYTES = tl.constexpr(4 * digest_value.BLOCK_WORDS)
_UNROLLED_BLOCKS = tl.constexpr(4)
_CHUNK_BYTES = tl.constexpr(1 << 17)
_SPLITMIX_STEP = tl.constexpr(digest_value.SPLITMIX_STEP)
_SPLITMIX_FIRST = tl.constexpr(digest_value.SPLITMIX_FIRST)
_SPLITMIX_SECOND = tl.constexpr(digest_value.SPLITMIX_SECOND)


class TritonKernel:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_interpreted = device.type == "cpu"
        self._keys = word_keys(device)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Digest plain, contiguous tensors into rows of four int64, on the current stream and without waiting."""
        rows = torch.zeros((len(tensors), 4), dtype=torch.int64, device=self._device)
        table: list[int] = []
        chunks = 0
        for tensor in tensors:
            table += (tensor.data_ptr(), tensor.nbytes, chunks)
            chunks += -(-tensor.nbytes // _CHUNK_BYTES.value)
        if not chunks:
            return rows
        with nullcontext() if self._is_interpreted else torch.accelerator.device_index(self._device.index):
            if len(tensors) == 1:
                digest_one[(chunks,)](table[0], table[1], self._keys, rows, num_warps=WARPS)
            else:
                # A copy from pageable memory would wait for the stream.
                pinned = torch.tensor(table, dtype=torch.int64, device="cpu", pin_memory=not self._is_interpreted)
                on_device = pinned.to(self._device, non_blocking=True)
                digest_many[(chunks,)](on_device, len(tensors), self._keys, rows, num_warps=WARPS)
        return rows


@triton.jit(do_not_specialize=["address", "size"])
def digest_one(address: tl.int64, size: tl.int64, keys: tl.tensor, rows: tl.tensor) -> None:
    _add_chunk(address.to(tl.int64), size.to(tl.int64), tl.program_id(0).to(tl.int64), keys, rows)


@triton.jit(do_not_specialize=["count"])
def digest_many(table: tl.tensor, count: tl.int32, keys: tl.tensor, rows: tl.tensor) -> None:
    """A program takes one chunk. `table` holds each tensor's address, its size and the number of its first chunk."""
    chunk = tl.program_id(0).to(tl.int64)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + 3 * middle + 2) <= chunk
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    entry = table + 3 * low
    _add_chunk(tl.load(entry), tl.load(entry + 1), chunk - tl.load(entry + 2), keys, rows + 4 * low)


@triton.jit
def _add_chunk(address: tl.tensor, size: tl.tensor, chunk: tl.tensor, keys: tl.tensor, row: tl.tensor) -> None:
    """Sums down the blocks for each place in a block, and across the places just once, at the end."""
    places = tl.arange(0, _WORDS)
    start = chunk * _CHUNK_BYTES
    stop = tl.minimum(start + _CHUNK_BYTES, size)
    zeros = tl.zeros([_WORDS], tl.uint64)
    sums = (zeros, zeros, zeros, tl.zeros([_WORDS], tl.uint32))

    aligned_stop = tl.where(address % 16 == 0, stop, 0)
    while start + _UNROLLED_BLOCKS * _BLOCK_BYTES <= aligned_stop:
        data = tl.multiple_of((address + start).to(tl.pointer_type(tl.uint32)), 16)
        for block in tl.static_range(_UNROLLED_BLOCKS):
            sums = _add_block(sums, tl.load(data + block * _WORDS + places), start // _BLOCK_BYTES + block)
        start += _UNROLLED_BLOCKS * _BLOCK_BYTES
    while start < stop:
        first_bytes = (address + start).to(tl.pointer_type(tl.uint8)) + 4 * places
        words = tl.zeros([_WORDS], tl.uint32)
        for byte in tl.static_range(4):
            loaded = tl.load(first_bytes + byte, mask=4 * places + byte < stop - start, other=0)
            words |= loaded.to(tl.uint32) << 8 * byte
        sums = _add_block(sums, words, start // _BLOCK_BYTES)
        start += _BLOCK_BYTES

    plain, by_block, keyed, xor = sums
    indexed = by_block * _WORDS + plain * places.to(tl.uint64)
    keyed *= tl.load(keys + places).to(tl.uint64)
    xor_pairs = xor.to(tl.uint64) << (places % 2 * 32).to(tl.uint64)
    tl.atomic_add(row, tl.sum(plain).to(tl.int64), sem="relaxed")
    tl.atomic_add(row + 1, tl.sum(indexed).to(tl.int64), sem="relaxed")
    tl.atomic_add(row + 2, tl.sum(keyed).to(tl.int64), sem="relaxed")
    tl.atomic_xor(row + 3, tl.xor_sum(xor_pairs, 0).to(tl.int64), sem="relaxed")


@triton.jit
def _add_block(sums: tl.tuple, words: tl.tensor, block: tl.tensor) -> tl.tuple:
    plain, by_block, keyed, xor = sums
    number = block.to(tl.uint64)
    mixed = (number + (_WORDS + 1)) * _SPLITMIX_STEP
    mixed = (mixed ^ mixed >> 30) * _SPLITMIX_FIRST
    mixed = (mixed ^ mixed >> 27) * _SPLITMIX_SECOND
    key = (mixed ^ mixed >> 31) | 1
    wide = words.to(tl.uint64)
    return plain + wide, by_block + wide * number, keyed + wide * key, xor ^ words
