"""A profile as tables: its events, their averages and its stages."""
