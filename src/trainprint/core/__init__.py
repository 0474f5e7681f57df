"""Settings, errors and the types that every other package shares."""
