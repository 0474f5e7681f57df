"""Starts, watches and stops a job's processes."""
