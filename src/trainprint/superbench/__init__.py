"""SuperBench's result files, rules and commands."""
