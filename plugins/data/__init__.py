"""Data catalogues."""
