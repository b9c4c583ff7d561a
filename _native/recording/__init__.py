"""Each thread's stack of open spans, and user spans."""
