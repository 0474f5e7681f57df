import math
import random
import struct
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprint.digests.tensors import digest
from trainprint.digests.value import Digest, Location, block_key, locate, word_key

DTYPES = ["bool", "int8", "float8_e4m3fn", "bfloat16", "float16", "float32", "complex64", "float64", "int64"]


def noise(seed, count):
    return bytearray(random.Random(seed).randbytes(count))


def digest_of(data, dtype, shape=(-1,)):
    return digest(torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape))


def flipped(data, bits):
    changed = bytearray(data)
    for bit in bits:
        changed[bit // 8] ^= 1 << bit % 8
    return changed


@pytest.mark.parametrize("dtype", [*DTYPES, "complex128"])
def test_every_single_flip_is_located(dtype):
    width = getattr(torch, dtype).itemsize * 8
    data = noise(0, 35 * 61 * width // 8)
    before = digest_of(data, dtype, (35, 61))
    for element in (0, 1, 1023, 1024, 35 * 61 - 1):
        for bit in range(width):
            after = digest_of(flipped(data, [element * width + bit]), dtype, (35, 61))
            assert locate(before, after) == Location(list(divmod(element, 61)), bit)


@given(st.sampled_from(DTYPES), st.integers(0, 2999), st.integers(0, 99), st.integers(1, 2**64 - 1))
def test_any_change_within_one_element_is_located(dtype, element, seed, mask):
    width = getattr(torch, dtype).itemsize * 8
    bits = [bit for bit in range(width) if mask >> bit & 1] or [0]
    data = noise(seed, 3000 * width // 8)
    after = digest_of(flipped(data, [element * width + bit for bit in bits]), dtype)
    assert locate(digest_of(data, dtype), after) == Location([element], bits[0] if len(bits) == 1 else None)


@pytest.mark.parametrize("dtype", DTYPES)
def test_changes_to_several_elements_are_seen_and_never_located(dtype):
    width = getattr(torch, dtype).itemsize * 8
    draw = random.Random(dtype)
    for data in (bytearray(2200 * width // 8), noise(1, 2200 * width // 8)):
        before = digest_of(data, dtype)
        for _ in range(200):
            first, stride, bit = draw.randrange(50), draw.choice([1, 2, 3, 32, 512]), draw.randrange(width)
            bits = [(first + n * stride) * width + draw.choice([bit, bit, 0]) for n in range(draw.randint(2, 5))]
            after = digest_of(flipped(data, bits), dtype)
            assert after != before
            assert locate(before, after) == Location()


def test_a_carry_is_not_taken_for_one_bit():
    assert locate(digest(torch.tensor([0, 7])), digest(torch.tensor([0, 8]))) == Location([1], None)


def test_a_scalar_has_the_empty_index():
    assert locate(digest(torch.tensor(1.0)), digest(torch.tensor(-1.0))) == Location([], 31)


def test_equal_or_unlike_tensors_have_no_location():
    ones = torch.ones(4)
    for other in (ones, torch.tensor([[1.0, 1], [1, -1]]), torch.tensor([1.0, 1, 1, -1]).view(torch.int32)):
        assert locate(digest(ones), digest(other)) == Location()


@pytest.mark.parametrize("bit", [0, 22, 31])
def test_periodic_flips_that_cancel_in_every_polynomial_sum_are_seen(bit):
    words = torch.zeros(1 << 15, dtype=torch.int32)
    mask = torch.tensor(1 << bit).to(torch.int32)
    words[::32] = torch.tensor([n.bit_count() % 2 for n in range(1024)]) * mask
    changed = words.clone()
    changed[::32] ^= mask
    before, after = digest(words).value, digest(changed).value
    assert (before[:16], before[24:]) == (after[:16], after[24:])
    assert before != after


def test_every_swap_of_two_rows_of_a_mask_is_seen():
    mask = torch.tensor([[(row & column).bit_count() % 2 for column in range(32)] for row in range(32)]).float()
    digests = {digest(mask)}
    for first, second in torch.combinations(torch.arange(32)).tolist():
        swapped = mask.clone()
        swapped[[first, second]] = mask[[second, first]]
        digests.add(digest(swapped))
    assert len(digests) == 1 + math.comb(32, 2)


@pytest.mark.parametrize("word", [2**31 + 5, 2**33 + 2**32 + 7, 2**35 - 1])
def test_a_flip_is_located_where_the_sums_have_wrapped(word):
    change = -(2**31)
    sums = (change, change * word, change * word_key(word % 1024) * block_key(word // 1024))
    after = struct.pack("<4Q", *(number % 2**64 for number in sums), 2**31 << word % 2 * 32)
    assert locate(Digest("int32", (2**35,), bytes(32)), Digest("int32", (2**35,), after)) == Location([word], 31)


def test_no_two_places_share_a_key():
    assert len({word_key(place) for place in range(1024)}) == 1024


def test_locating_loads_no_numeric_library():
    code = "import sys, trainprint.digests.value; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
