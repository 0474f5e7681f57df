"""Where a workload runs: starting, watching and ending its processes."""
