"""A stage's calls as spans."""
