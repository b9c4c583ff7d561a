"""Resuming a pass. `place` is what a pipe uses; the rest is imported when a state is needed."""
