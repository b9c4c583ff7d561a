"""Which epoch and share a pass is, and what follows from that: its seeds and its samples."""
