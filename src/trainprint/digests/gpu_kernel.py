# mypy: allow-untyped-decorators
"""The Triton kernels: the digest, and the norm with the count of non-finite values. They take memory by address.

A program reads one chunk of one tensor, and adds its share to the tensor's row of four 64-bit numbers.
"""

import triton
import triton.language as tl

from trainprint.digests import value as digest_value

TABLE_COLUMNS = tl.constexpr(4)
"""A table holds each tensor's address, its size, the number of its first chunk, and its format."""
_WORDS = tl.constexpr(digest_value.BLOCK_WORDS)
_BLOCK_BYTES = tl.constexpr(4 * digest_value.BLOCK_WORDS)
_UNROLLED_BLOCKS = tl.constexpr(4)
_MEASURED_ELEMENTS = tl.constexpr(2048)
_SPLITMIX_STEP = tl.constexpr(digest_value.SPLITMIX_STEP)
_SPLITMIX_FIRST = tl.constexpr(digest_value.SPLITMIX_FIRST)
_SPLITMIX_SECOND = tl.constexpr(digest_value.SPLITMIX_SECOND)


# No argument is specialised, so that one compiled kernel serves every launch.
@triton.jit(do_not_specialize=["address", "size", "chunk_bytes", "keys", "rows"])
def digest_one(address: tl.int64, size: tl.int64, chunk_bytes: tl.int64, keys: tl.int64, rows: tl.int64) -> None:
    start = tl.program_id(0).to(tl.int64) * chunk_bytes
    _digest_chunk(address.to(tl.int64), start, tl.minimum(start + chunk_bytes, size), keys, rows.to(tl.int64))


@triton.jit(do_not_specialize=["table", "count", "chunk_bytes", "keys", "rows"])
def digest_many(table: tl.int64, count: tl.int64, chunk_bytes: tl.int64, keys: tl.int64, rows: tl.int64) -> None:
    address, start, stop, _, row = _own_chunk(table, count, chunk_bytes, rows)
    _digest_chunk(address, start, stop, keys, row)


@triton.jit(do_not_specialize=["table", "count", "chunk_bytes", "keys", "rows"])
def measure_many(table: tl.int64, count: tl.int64, chunk_bytes: tl.int64, keys: tl.int64, rows: tl.int64) -> None:
    """The formats are numbered as in `layouts.FLOAT_FORMATS`. A bf16 is loaded as bits, since old cards have none."""
    address, start, stop, number, row = _own_chunk(table, count, chunk_bytes, rows)
    if number == 1:
        _measure_chunk(address + start, (stop - start) // 4, row, tl.float32)
    elif number == 2:
        _measure_chunk(address + start, (stop - start) // 2, row, tl.uint16)
    elif number == 3:
        _measure_chunk(address + start, (stop - start) // 2, row, tl.float16)
    elif number == 4:
        _measure_chunk(address + start, (stop - start) // 8, row, tl.float64)


@triton.jit
def _own_chunk(table: tl.tensor, count: tl.tensor, chunk_bytes: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Search the table for the tensor that this program's chunk belongs to."""
    entries = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    chunk = tl.program_id(0).to(tl.int64)
    high = count.to(tl.int64)
    low = high * 0
    while high - low > 1:
        middle = (low + high) >> 1
        has_begun = tl.load(entries + TABLE_COLUMNS * middle + 2) <= chunk
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    entry = entries + TABLE_COLUMNS * low
    start = (chunk - tl.load(entry + 2)) * chunk_bytes
    stop = tl.minimum(start + chunk_bytes, tl.load(entry + 1))
    return tl.load(entry), start, stop, tl.load(entry + 3), rows + 32 * low


@triton.jit
def _digest_chunk(address: tl.tensor, start: tl.tensor, stop: tl.tensor, keys: tl.tensor, row: tl.tensor) -> None:
    """Sums down the blocks for each place in a block, and across the places just once, at the end."""
    places = tl.arange(0, _WORDS)
    zeros = tl.zeros([_WORDS], tl.uint64)
    sums = (zeros, zeros, zeros, tl.zeros([_WORDS], tl.uint32))

    aligned_stop = tl.where(address % 16 == 0, stop, 0)
    while start + _UNROLLED_BLOCKS * _BLOCK_BYTES <= aligned_stop:
        data = tl.multiple_of((address + start).to(tl.pointer_type(tl.uint32)), 16)
        for block in tl.static_range(_UNROLLED_BLOCKS):
            sums = _add_block(sums, tl.load(data + block * _WORDS + places), start + block * _BLOCK_BYTES)
        start += _UNROLLED_BLOCKS * _BLOCK_BYTES
    # A view into a bucket of gradients is often aligned to its words only.
    aligned_stop = tl.where(address % 4 == 0, stop, 0)
    while start + _BLOCK_BYTES <= aligned_stop:
        sums = _add_block(sums, tl.load((address + start).to(tl.pointer_type(tl.uint32)) + places), start)
        start += _BLOCK_BYTES
    while start < stop:
        first_bytes = (address + start).to(tl.pointer_type(tl.uint8)) + 4 * places
        words = tl.zeros([_WORDS], tl.uint32)
        for byte in tl.static_range(4):
            loaded = tl.load(first_bytes + byte, mask=4 * places + byte < stop - start, other=0)
            words |= loaded.to(tl.uint32) << 8 * byte
        sums = _add_block(sums, words, start)
        start += _BLOCK_BYTES

    plain, by_block, keyed, xor = sums
    indexed = by_block * _WORDS + plain * places.to(tl.uint64)
    keyed *= tl.load(tl.multiple_of(keys.to(tl.int64).to(tl.pointer_type(tl.uint32)), 16) + places).to(tl.uint64)
    xor_pairs = xor.to(tl.uint64) << (places % 2 * 32).to(tl.uint64)
    numbers = row.to(tl.pointer_type(tl.int64))
    tl.atomic_add(numbers, tl.sum(plain).to(tl.int64), sem="relaxed")
    tl.atomic_add(numbers + 1, tl.sum(indexed).to(tl.int64), sem="relaxed")
    tl.atomic_add(numbers + 2, tl.sum(keyed).to(tl.int64), sem="relaxed")
    tl.atomic_xor(numbers + 3, tl.xor_sum(xor_pairs, 0).to(tl.int64), sem="relaxed")


@triton.jit
def _add_block(sums: tl.tuple, words: tl.tensor, start: tl.tensor) -> tl.tuple:
    plain, by_block, keyed, xor = sums
    # 32 bits count the blocks of 16 TiB, and let the compiler choose a narrower multiplication.
    number = (start.to(tl.uint64) // _BLOCK_BYTES).to(tl.uint32).to(tl.uint64)
    mixed = (number + (_WORDS + 1)) * _SPLITMIX_STEP
    mixed = (mixed ^ mixed >> 30) * _SPLITMIX_FIRST
    mixed = (mixed ^ mixed >> 27) * _SPLITMIX_SECOND
    key = (mixed ^ mixed >> 31) | 1
    wide = words.to(tl.uint64)
    return plain + wide, by_block + wide * number, keyed + wide * key, xor ^ words


@triton.jit
def _measure_chunk(address: tl.tensor, count: tl.tensor, row: tl.tensor, dtype: tl.constexpr) -> None:
    """Add the sum of squares to the row's first number, as a double, and the non-finite count to its second."""
    places = tl.arange(0, _MEASURED_ELEMENTS)
    data = address.to(tl.pointer_type(dtype))
    sums = (tl.zeros([_MEASURED_ELEMENTS], tl.float64), tl.zeros([_MEASURED_ELEMENTS], tl.int32))
    start = count * 0
    aligned_count = tl.where(address % 16 == 0, count, 0)
    while start + _MEASURED_ELEMENTS <= aligned_count:
        sums = _add_values(sums, tl.load(tl.multiple_of(data + start, 16) + places))
        start += _MEASURED_ELEMENTS
    while start < count:
        sums = _add_values(sums, tl.load(data + start + places, mask=places < count - start, other=0))
        start += _MEASURED_ELEMENTS
    squares, nonfinite = sums
    tl.atomic_add(row.to(tl.pointer_type(tl.float64)), tl.sum(squares), sem="relaxed")
    tl.atomic_add(row.to(tl.pointer_type(tl.int64)) + 1, tl.sum(nonfinite).to(tl.int64), sem="relaxed")


@triton.jit
def _add_values(sums: tl.tuple, loaded: tl.tensor) -> tl.tuple:
    squares, nonfinite = sums
    values = (loaded.to(tl.uint32) << 16).to(tl.float32, bitcast=True) if loaded.dtype == tl.uint16 else loaded
    wide = values.to(tl.float64)
    return squares + wide * wide, nonfinite + tl.where(tl.abs(values) < float("inf"), 0, 1)
