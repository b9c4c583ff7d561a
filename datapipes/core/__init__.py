"""What a pipe is: its stage, its graph and its chained methods. It knows no particular pipe."""
