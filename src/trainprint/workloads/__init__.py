"""Models with their data and loss. The loop that trains them is in trainprint.training."""
