"""The client: all that a user can do with tasks. The command line prints what this returns."""
