"""Small parts that know nothing of profiles, which every layer above may use."""
