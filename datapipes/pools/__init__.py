"""The threads and processes behind the parallel pipes. Imported when one of those first runs."""
