"""Digests of tensors, traces of trainings, and where two traces part."""
