"""A site's own plugins."""
