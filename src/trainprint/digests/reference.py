"""The digest in plain PyTorch: it is slow, but runs on any device, and the fast kernels are checked against it."""

from collections.abc import Sequence

import torch

from trainprint.digests.value import BLOCK_WORDS, SPLITMIX_FIRST, SPLITMIX_SECOND, SPLITMIX_STEP

_CHUNK_BYTES = 1 << 22


def reference_digests(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Digest plain, contiguous tensors into rows of four int64, on their device and without synchronising."""
    keys = word_keys(tensors[0].device)
    return torch.stack([_digest(as_bytes(tensor), keys) for tensor in tensors])


def word_keys(device: torch.device) -> torch.Tensor:
    """Return the key of each word position in a block, as int64."""
    return _shift_right(_splitmix64(torch.arange(BLOCK_WORDS, device=device)), 32) | 1


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor's memory as flat bytes."""
    # Not reshape: it keeps the odd stride that a contiguous tensor of one element or none may have.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _digest(data: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Digest flat bytes. int64 arithmetic wraps, which gives the sums modulo 2^64 that the format needs."""
    sums, xor = keys.new_zeros(3), keys.new_zeros(1)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        # Zeros add nothing to a sum or an XOR, and a power of two folds evenly.
        padded = chunk.new_zeros(max(4 * BLOCK_WORDS, 1 << (len(chunk) - 1).bit_length()))
        padded[: len(chunk)] = chunk
        words = padded.view(torch.int32).long() & 0xFFFFFFFF
        index = torch.arange(start // 4, start // 4 + len(words), device=data.device)
        block_keys = _splitmix64(index[::BLOCK_WORDS] // BLOCK_WORDS + BLOCK_WORDS) | 1
        keyed = (words.view(-1, BLOCK_WORDS) * keys).sum(1) * block_keys
        sums += torch.stack([words.sum(), (index * words).sum(), keyed.sum()])
        pairs = padded.view(torch.int64)
        while len(pairs) > 1:
            pairs = pairs[: len(pairs) // 2] ^ pairs[len(pairs) // 2 :]
        xor ^= pairs
    return torch.cat([sums, xor])


def _splitmix64(numbers: torch.Tensor) -> torch.Tensor:
    mixed = (numbers + 1) * (SPLITMIX_STEP - (1 << 64))
    mixed = (mixed ^ _shift_right(mixed, 30)) * (SPLITMIX_FIRST - (1 << 64))
    mixed = (mixed ^ _shift_right(mixed, 27)) * (SPLITMIX_SECOND - (1 << 64))
    return mixed ^ _shift_right(mixed, 31)


def _shift_right(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """Shift right as if the numbers were unsigned."""
    return (numbers >> bits) & ((1 << 64 - bits) - 1)
