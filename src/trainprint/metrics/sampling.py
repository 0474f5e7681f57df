"""The steps at which SuperBench's determinism benchmark samples the loss and the mean activation."""


def is_sample_step(step: int, warmup: int, check_frequency: int) -> bool:
    """Tell whether this step is sampled. Callers use the last step of a run that is too short to have one."""
    return step > warmup and step % check_frequency == 0
