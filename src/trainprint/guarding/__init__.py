"""The part of `guard` that runs inside the training."""
