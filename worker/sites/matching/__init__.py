"""Says where jobs can run, and why not elsewhere."""
