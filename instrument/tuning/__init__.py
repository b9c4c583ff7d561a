"""Finds a DataLoader's best settings by short trials."""
