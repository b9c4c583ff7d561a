"""Finds a DataLoader's best settings, by trying them in turn in a running loop."""
