"""The bytes of a journal: writing them, and reading them back."""
