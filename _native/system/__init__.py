"""The clock, descriptors, locks and errors: what the core needs of the system and of Python."""
