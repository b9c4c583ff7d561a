"""Pipes that fetch, cache and save files."""

__all__: list[str] = []
