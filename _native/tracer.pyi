"""Used by `_native.stage` alone."""
