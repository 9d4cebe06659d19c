"""Site catalogues."""
