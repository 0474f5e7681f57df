"""Watches a training, and takes the digest of each of its tensors."""
