"""Draws random numbers for a training in fp64, so that they are the ones that it draws in fp32.

One seed gives unrelated numbers in the two dtypes. The fp32 ones in turn differ in their last bits between instruction
sets. So the generator's uniform numbers, which are exact, are drawn in fp32 and then shaped in fp64.
"""

import math

import torch

_BLOCK = 16
_LAST_BITS = 1e-4


def draw_uniform(like: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    return torch.empty_like(like, dtype=torch.float32).uniform_(generator=generator).double()


def draw_normal(like: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    native = torch.empty_like(like, dtype=torch.float32)
    if not native.is_cpu or native.numel() < _BLOCK or not native.is_contiguous():
        return native.normal_(generator=generator).double()
    twin = torch.Generator()
    twin.set_state((generator or torch.default_generator).get_state())
    native.normal_(generator=generator)
    count = native.numel()
    portable = torch.empty(count, dtype=torch.float64)
    uniform = torch.rand(count, dtype=torch.float32, generator=twin)
    whole = count - count % _BLOCK
    _box_muller(uniform[:whole], portable[:whole])
    if whole < count:
        _box_muller(torch.rand(_BLOCK, dtype=torch.float32, generator=twin), portable[-_BLOCK:])
    # A torch that samples in another way keeps its own numbers.
    is_same = torch.allclose(portable[:_BLOCK].float(), native.view(-1)[:_BLOCK], rtol=_LAST_BITS, atol=_LAST_BITS)
    return portable.view(native.shape) if is_same else native.double()


def _box_muller(uniform: torch.Tensor, into: torch.Tensor) -> None:
    """Pair each of eight uniform numbers with one of the next eight, as torch does on a CPU."""
    first, second = uniform.view(-1, 2, _BLOCK // 2).unbind(1)
    radius, angle = (1 - first).double().log_().mul_(-2).sqrt_(), second.double().mul_(2 * math.pi)
    blocks = into.view(-1, 2, _BLOCK // 2)
    blocks[:, 0], blocks[:, 1] = angle.cos().mul_(radius), angle.sin_().mul_(radius)
