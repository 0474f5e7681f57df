"""Prefect flows: the chains, each written once, whichever orchestrator runs it."""
