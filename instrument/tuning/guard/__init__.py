"""Keeps a throwaway run from changing any file that was there before it."""
