"""Examines one run against itself, as it is stored."""
