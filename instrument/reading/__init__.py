"""Turns journals into totals and Arrow columns. Imported only when a profile is read."""
