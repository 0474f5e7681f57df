"""Sketches a training for `diff`, as it is, with noise, or in fp64. All of this runs in the training process."""
