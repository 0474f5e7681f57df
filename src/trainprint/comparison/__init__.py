"""Compares traces, and finds the first tensor that differs."""
