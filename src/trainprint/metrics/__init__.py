"""Timing and memory meters."""
