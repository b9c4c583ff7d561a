"""What a program calls to mark its own work: spans, tags, the recording switch, schedules."""
