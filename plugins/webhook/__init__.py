"""Posts events to a web address."""
