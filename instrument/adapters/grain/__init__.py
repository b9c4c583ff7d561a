"""grain: its datasets and iterators, its threads and its worker processes."""
