"""How far two tensors are apart, from their bytes."""

import numpy as np

from trainprint.core.operators import Distance
from trainprint.digests.value import element_bytes


def distance(dtype: str, one: bytes, other: bytes, *, sampled: bool = False) -> Distance | None:
    """Compare two tensors' bytes element by element. Return None for a dtype with another layout."""
    width = element_bytes(dtype)
    if width is None or len(one) != len(other):
        return None
    is_float = "float" in dtype or dtype.startswith("complex")
    width //= 2 if dtype.startswith("complex") else 1
    left, right = (_ordered(np.frombuffer(each, f"<u{width}"), is_float, "int" in dtype[:3]) for each in (one, other))
    gaps = np.maximum(left, right) - np.minimum(left, right)
    return Distance(int(np.count_nonzero(gaps)), len(gaps), int(gaps.max(initial=0)), sampled)


def _ordered(bits: np.ndarray, is_float: bool, is_signed: bool) -> np.ndarray:
    """Map the bits to unsigned integers that are ordered as the values are, with neighbours one apart."""
    sign = bits.dtype.type(1 << (8 * bits.itemsize - 1))
    if is_float:
        return np.where(bits & sign, ~bits, bits | sign)
    return bits ^ sign if is_signed else bits
