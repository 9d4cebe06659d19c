"""Where jobs may run: the ads that place them, and the offers that they match."""
