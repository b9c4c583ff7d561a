"""The per-sample paths of the adapters for other libraries."""
