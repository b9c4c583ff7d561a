"""The base classes of pipes, and what happens when a pass over one begins."""
