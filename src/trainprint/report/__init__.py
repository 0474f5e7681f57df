"""Verdicts for people: the terminal and the HTML page."""
