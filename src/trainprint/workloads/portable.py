"""Random numbers with the same bits on every CPU, device and library version.

torch's samplers differ between instruction sets, and NumPy's distributions may change between versions. PCG64's raw
integers do neither, and they go through nothing here but integer arithmetic and one exactly rounded product.
"""

import hashlib
import math

import numpy as np
import torch

_CHUNK = 2**18


class Stream:
    """A random generator that depends only on a seed and a key, so that no stream's draws affect another's."""

    def __init__(self, seed: int, *key: str | int) -> None:
        name = "/".join(map(str, (seed, *key)))
        self._bits = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "little"))

    def words(self, count: int) -> np.ndarray:
        return np.asarray(self._bits.random_raw(count), dtype="<u8")

    def integers(self, below: int, *shape: int) -> torch.Tensor:
        return torch.from_numpy((self.words(math.prod(shape)) % np.uint64(below)).astype(np.int64)).reshape(shape)

    def normal(self, *shape: int) -> torch.Tensor:
        """Draw from nearly the standard normal distribution: each number is the sum of four uniform ones."""
        parts = self.words(math.prod(shape)).view("<i2").astype(np.int32)
        sums = parts[0::4] + parts[1::4] + parts[2::4] + parts[3::4] + 2
        return torch.from_numpy(sums.astype(np.float32) * np.float32(math.sqrt(3) / 2**16)).reshape(shape)

    def fill_uniform(self, tensor: torch.Tensor, deviation: float) -> None:
        """Fill the tensor with mean 0 and this standard deviation, in logical order whatever its memory layout."""
        scale = np.float32(deviation * math.sqrt(3) / 2**23)
        filled = tensor.detach().contiguous()
        for chunk in filled.view(-1).split(_CHUNK):
            # 24 bits, which float32 holds exactly.
            integers = self.words((len(chunk) + 1) // 2).view("<i4")[: len(chunk)] >> 8
            chunk.copy_(torch.from_numpy(integers.astype(np.float32) * scale))
        if not tensor.is_contiguous():
            tensor.detach().copy_(filled)


def permutation(count: int, seed: int, epoch: int) -> torch.Tensor:
    """Shuffle the numbers below `count` into this epoch's order."""
    return torch.from_numpy(np.argsort(Stream(seed, "shuffle", epoch).words(count), kind="stable"))
