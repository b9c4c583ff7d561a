"""The state of a recorded process: its garbage collector, its memory and its threads."""
