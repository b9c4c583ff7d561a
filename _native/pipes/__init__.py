"""The iterators of the hot pipes."""
