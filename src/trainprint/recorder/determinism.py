"""What a plan imposes on a training process. Each part waits until its library is there."""

import os
import random
import sys
from typing import Any

from trainprint.core.plan import Plan


def seed_python(plan: Plan) -> None:
    if plan.seed is not None:
        random.seed(_seed_of_rank(plan.seed))


def seed_numpy(plan: Plan) -> None:
    if plan.seed is not None:
        numpy_random = sys.modules["numpy.random"]
        numpy_random.seed(_seed_of_rank(plan.seed) % 2**32)
        # Where default_rng() gets its entropy when it is given no seed.
        numpy_random.bit_generator.randbits = random.Random(_seed_of_rank(plan.seed)).getrandbits


def configure_torch(plan: Plan) -> None:
    torch: Any = sys.modules["torch"]
    if plan.seed is not None:
        torch.manual_seed(_seed_of_rank(plan.seed))
    if plan.threads is not None:
        torch.set_num_threads(plan.threads)
    if plan.pin_threads:
        torch.set_num_threads = lambda count: None
    if plan.deterministic_algorithms:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False


def _seed_of_rank(seed: int) -> int:
    """Give each rank under torchrun its own seed, so that it draws its own noise as it would unseeded."""
    return seed + (int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0)
