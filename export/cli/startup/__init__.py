"""A folder that goes on the path of a program to be recorded, for its `sitecustomize`."""
