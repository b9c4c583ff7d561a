"""Our own DataLoader. docs/architecture.md says how its files work together."""
