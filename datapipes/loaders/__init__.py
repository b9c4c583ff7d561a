"""Pipes in other libraries' loaders, a file for each."""
