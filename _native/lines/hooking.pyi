"""Used by the core alone."""
