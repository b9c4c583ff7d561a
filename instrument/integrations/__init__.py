"""Brings the answer to where people watch a run. Each file imports its framework."""
