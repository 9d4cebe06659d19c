"""Work that the workers trigger periodically."""
