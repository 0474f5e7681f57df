"""Reads and writes SuperBench's result files, and applies its diagnosis and summary rules."""
