"""The recurring actions, which each worker's housekeeper runs."""
