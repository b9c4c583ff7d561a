"""The thread that notices a call that does not return, and writes down where it is."""
