"""Decides what each thread records and where. The core calls in here; nothing here reads."""
