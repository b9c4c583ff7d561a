"""Used by `_native.stages.stage` alone."""
