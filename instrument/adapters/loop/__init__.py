"""What is around a loader in the user's own code: wrappers, a prefetch thread, and the GPU."""
