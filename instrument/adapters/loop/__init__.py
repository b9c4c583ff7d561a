"""The loop itself: finding it, timing its lines, and asking whether its device waits too."""
