"""The fault campaign: plants faults from outside, and scores the detector against the real bytes."""
