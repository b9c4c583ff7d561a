"""torch's DataLoader: `consumer` records the loop's side, and `workers` the fetching side."""
