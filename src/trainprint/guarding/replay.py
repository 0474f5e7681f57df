"""The first sensor: runs an operator a second time on its live inputs, and compares every bit."""

from collections import Counter
from typing import Any

from trainprint.core.guard_result import Coverage
from trainprint.guarding.calls import Call, Execution, bytes_spanned, require_room
from trainprint.guarding.confirmation import Mismatch, confirm
from trainprint.guarding.products import RolledProduct, can_be_rolled
from trainprint.guarding.repeatability import repeatability_of

# Products of one shape use the same units, so a few of them show a steady fault. Rolling copies the operands.
_ROLLS_OF_A_LARGE_SHAPE, _LARGE_BYTES = 3, 1 << 21


class Replay:
    """It lasts for one step. Each step finds out anew which shapes can be rolled, and so tests the others too."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._seen: Counter[Any] = Counter()
        self._summed_by_place: set[Any] = set()

    def check(self, call: Call, inputs: bytes | None, live: Execution) -> Mismatch | None:
        if repeatability_of(call.operator).is_product and can_be_rolled(call):
            shapes = (call.operator, *((each.shape, each.stride(), each.dtype) for each in call.args))
            self._seen[shapes] += 1
            is_worth_copying = (
                self._seen[shapes] <= _ROLLS_OF_A_LARGE_SHAPE
                or bytes_spanned([*call.args, *live.outputs]) < _LARGE_BYTES
            )
            if is_worth_copying and shapes not in self._summed_by_place:
                product = RolledProduct(call, live.outputs)
                if (rolled := product.run()).digests == live.digests:
                    self._coverage.rolled_products += 1
                    return None
                self._summed_by_place.add(shapes)
                return product.examine(inputs, live, rolled)
        require_room(call.device, bytes_spanned(live.outputs))
        again = Execution.of(call.run())
        return None if again.digests == live.digests else confirm(call, inputs, live, again)
