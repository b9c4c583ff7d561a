"""Timing the lines of a sampled call."""
