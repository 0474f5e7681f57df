"""Where tensors lie in memory. A training shows the same tensors at every step, so this is worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from trainprint.digests.logical_bytes import unobserved

if TYPE_CHECKING:
    from trainprint.digests.gpu_launcher import Table

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
FLOAT_FORMATS = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.float64: 4,
    torch.complex64: 1,
    torch.complex128: 4,
}
"""The dtypes that the device's kernel can measure. Any other has the format 0."""
in_function_mode = torch._C._is_torch_function_mode_enabled
_MAX_ELEMENT_BYTES = 16
_LARGE_MATRIX, _TILE = 1 << 18, 16


@dataclass
class Group:
    """Those of a layout's tensors that are on one device."""

    device: torch.device
    places: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    formats: list[int] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    spans: list[int] = field(default_factory=list)
    """Address, size, address, size and so on."""
    tables: dict[int, "Table"] = field(default_factory=dict)
    """By stream."""


class Layout:
    """Describes plain, contiguous tensors, and keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        groups: dict[torch.device, Group] = {}
        for place, tensor in enumerate(tensors):
            group = groups.get(tensor.device) or groups.setdefault(tensor.device, Group(tensor.device))
            group.places.append(place)
            group.sizes.append(tensor.nbytes)
            group.formats.append(FLOAT_FORMATS.get(tensor.dtype, 0))
        self.groups = list(groups.values())
        self.order = np.argsort([place for group in self.groups for place in group.places])
        """It takes the groups' rows, one group after the other, back into the order of the tensors."""
        self._move_to(list(map(Tensor.data_ptr, tensors)))

    def _move_to(self, addresses: list[int]) -> None:
        self._addresses = addresses
        for group in self.groups:
            own = [addresses[place] for place in group.places]
            if own != group.addresses:
                group.addresses, group.tables = own, {}
                group.spans = [0] * (2 * len(own))
                group.spans[::2], group.spans[1::2] = own, group.sizes


class ReusableLayout(Layout):
    """A layout that can take on other tensors of the same kinds, with no Python for each of them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        self._count, self._are_alike = len(tensors), likeness_test(*tensors)

    def take_on(self, tensors: Sequence[Tensor]) -> bool:
        """Describe these tensors from now on, if they differ from the last in nothing but their addresses."""
        if len(tensors) != self._count or in_function_mode() or not self._are_alike(*tensors):
            return False
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            if not has_storage(min(addresses), max(map(Tensor.storage_offset, tensors))):
                return False
            self._move_to(addresses)
        return True


def reusable_layout(tensors: Sequence[Tensor]) -> ReusableLayout | None:
    """Return None unless all the tensors can be read where they lie."""
    return ReusableLayout(tensors) if tensors and all(map(plain_address, tensors)) else None


def likeness_test(*tensors: Tensor) -> Callable[..., bool]:
    """Return a native test of whether as many other tensors have these types, devices, dtypes, shapes and strides.

    It compares their dispatch keys too, which tell sparse, nested, conjugate and wrapped tensors from plain ones.
    """
    guards: Any = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def plain_address(tensor: Tensor) -> int:
    """Return the address of a tensor that can be read in place, or 0 if it needs `logical_bytes` first."""
    if type(tensor) not in PLAIN_TYPES or in_function_mode():
        return 0
    try:
        if not tensor.is_contiguous() or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return 0
        address = tensor.data_ptr()
    except RuntimeError:  # Compressed sparse layouts, mkldnn and torch.func's wrappers have no memory of their own.
        return 0
    return address if has_storage(address, tensor.storage_offset()) else 0


def transposed_address(tensor: Tensor) -> int:
    """Return the address of a large, transposed matrix of words that the CPU's kernel can read in place, or else 0."""
    if type(tensor) not in PLAIN_TYPES or in_function_mode() or tensor.is_nested or tensor.layout is not torch.strided:
        return 0
    if not (tensor.is_cpu and tensor.dim() == 2 and tensor.dtype is torch.float32 and tensor.numel() >= _LARGE_MATRIX):
        return 0
    if tensor.size(0) % _TILE or tensor.size(1) < _TILE:
        return 0
    with unobserved():
        return plain_address(tensor.T)


def has_storage(address: int, offset: Any) -> bool:
    """With no storage behind it, as when it is meta or was freed, a tensor's address is just its offset in bytes."""
    is_above: bool = address > _MAX_ELEMENT_BYTES * offset
    return is_above
