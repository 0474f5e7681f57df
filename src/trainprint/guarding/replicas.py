"""The third sensor: compares replicated weights across ranks, and finds out whether this rank is the odd one."""

import gc
import json
import math
from collections import Counter
from dataclasses import dataclass

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from trainprint.core.places import MIN_ELEMENTS_FOR_A_FLIP, Flip
from trainprint.core.verdict import Verdict
from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import describe
from trainprint.digests.value import DIGEST_BYTES, Digest, Location, classify_flip, locate
from trainprint.guarding.peers import Peers
from trainprint.recorder.replication import Replication

# A rank reads only its neighbours, so that the traffic grows with the number of ranks and not with its square.
_NEIGHBOURS_EACH_WAY = 2
_UNKNOWN_CAUSE = "Look for code that changes the weights on some ranks only. The hardware is not ruled out."


@dataclass(frozen=True)
class Split:
    verdict: Verdict
    weight: Tensor
    words: str
    """They follow the weight's name."""
    location: Location
    suspects: list[str]
    """The nodes of all the ranks that were compared, if there is no majority. Otherwise this rank is the odd one."""


class Replicas:
    def __init__(self, peers: Peers, node: str) -> None:
        self._peers, self._node = peers, node
        self._replication: Replication | None = None
        self.comparisons = 0

    def compare(self, step: int, weights: list[Tensor]) -> Split | None:
        """Every rank calls this after the same step, with the weights of its optimizer."""
        peers, groups = self._peers, self._groups(weights)
        queue, own = DigestQueue(), {}
        for ranks, places in groups.items():
            queue.add_many([weights[place] for place in places])
            own[_label(ranks)] = queue.drain().hex()
        peers.post(f"weights/{step}/{peers.rank}", json.dumps({"node": self._node, "digests": own}).encode())
        peers.meet(f"digested/{step}")
        splits, has_compared = [], False
        for ranks, places in groups.items():
            posts = {rank: peers.read(f"weights/{step}/{rank}") for rank in _neighbours(ranks, peers.rank)}
            found = {rank: json.loads(post) for rank, post in posts.items() if post}
            held = {rank: post["digests"].get(_label(ranks), "") for rank, post in found.items()}
            # Ranks whose optimizers hold different weights cannot be lined up.
            held = {rank: bytes.fromhex(each) for rank, each in held.items() if len(each) == len(own[_label(ranks)])}
            has_compared |= len(held) > 1
            if peers.rank in held and len(set(held.values())) > 1:
                nodes = list(dict.fromkeys(found[rank]["node"] for rank in held))
                splits.append(self._judge([weights[place] for place in places], held, nodes))
        self.comparisons += has_compared
        return min(filter(None, splits), key=lambda split: split.verdict.position, default=None)

    def _groups(self, weights: list[Tensor]) -> dict[tuple[int, ...], list[int]]:
        """Return the places of the weights that each set of ranks replicates."""
        if self._replication is None:
            self._replication = Replication()
            # The wrapper may have been made before the guard was.
            for item in gc.get_objects():
                if issubclass(type(item), DistributedDataParallel) and hasattr(item, "reducer"):
                    self._replication.see_wrapper(item)
        groups: dict[tuple[int, ...], list[int]] = {}
        for place, ranks in enumerate(self._replication.ranks_of(weights)):
            if len(ranks) > 1:
                groups.setdefault(ranks, []).append(place)
        return groups

    def _judge(self, weights: list[Tensor], held: dict[int, bytes], nodes: list[str]) -> Split | None:
        rank = self._peers.rank
        usual, count = Counter(held.values()).most_common(1)[0]
        has_majority = 2 * count > len(held)
        if has_majority and held[rank] == usual:
            return None
        if not has_majority:
            usual = next(each for each in held.values() if each != held[rank])
        differing = []
        for weight, start in zip(weights, range(0, len(usual), DIGEST_BYTES), strict=True):
            theirs, ours = (
                Digest(*describe(weight), each[start : start + DIGEST_BYTES]) for each in (usual, held[rank])
            )
            if theirs != ours:
                differing.append((weight, ours, locate(theirs, ours)))
        weight, digest, location = differing[0]
        others = _listed([each for each in held if each != rank and (held[each] == usual or not has_majority)])
        words = f"differs on rank {rank} from {others}{', which agree' if has_majority else ''}"
        is_fault = len(differing) == 1 and _is_one_wrong_element(digest, location)
        if is_fault:
            bit = "" if location.bit is None else f"bit {location.bit} of "
            undecided = "" if has_majority else " No majority says which of them is wrong."
            words += f", in {bit}element {location.index} alone.{undecided}"
        else:
            more = f", and so {'does' if len(differing) == 2 else 'do'} {len(differing) - 1:,} more"
            words += f"{more if len(differing) > 1 else ''}. {_UNKNOWN_CAUSE}"
        verdict = Verdict.CORRUPT if is_fault else Verdict.NONDETERMINISTIC
        return Split(verdict, weight, words, location, [] if has_majority else nodes)


def _is_one_wrong_element(digest: Digest, location: Location) -> bool:
    """Software moves many elements. A flip's trace is no longer one bit once the optimizer has stepped."""
    is_large = math.prod(digest.shape) >= MIN_ELEMENTS_FOR_A_FLIP
    is_coarse = digest.dtype not in ("float32", "float64")
    # In a coarse format, a tiny change of every update can move a single element by its last place.
    return location.index is not None and is_large and not (is_coarse and classify_flip(digest, location) is Flip.WEAK)


def _label(ranks: tuple[int, ...]) -> str:
    return f"{hash(ranks):x}"


def _neighbours(ranks: tuple[int, ...], own: int) -> list[int]:
    steps = range(-_NEIGHBOURS_EACH_WAY, _NEIGHBOURS_EACH_WAY + 1)
    return sorted({ranks[(ranks.index(own) + step) % len(ranks)] for step in steps})


def _listed(ranks: list[int]) -> str:
    *first, last = map(str, ranks)
    return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"
