"""Watches what a trace does not show and findings need: optimizers, modes, tied weights and data loaders."""
