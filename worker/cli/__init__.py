"""The taskworker command."""
