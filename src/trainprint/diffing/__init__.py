"""Tells whether two trainings with other bits differ by rounding, or are another computation."""
