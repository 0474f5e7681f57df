"""Work that spans several runs: a sweep, a soak, and pruning the store."""
