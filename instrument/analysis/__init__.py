"""What a profile says: events, averages, stages, the diagnosis and the report."""
