"""Many nodes: who agrees with whom, and which to drain."""
