"""The client: everything that a user can do with tasks. The commands print what it returns."""
