"""Arithmetic whose right answer is known, and is the same on every device and in every order of summation."""
