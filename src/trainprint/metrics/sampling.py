"""The steps at which SuperBench's determinism benchmark takes its two figures."""


def is_sample_step(step: int, warmup: int, check_frequency: int) -> bool:
    """A run that is too short to have one uses its last step."""
    return step > warmup and step % check_frequency == 0
