"""Which schedd takes a round, and whose turn it is."""
