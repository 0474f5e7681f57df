"""Turns what a recorder wrote into a run and its traces."""
