"""What to change, with the gain to expect, or why nothing would help."""
