"""Pipes that read files, a module for each family of formats."""

__all__: list[str] = []
