"""The links of a chain, and the recurring actions."""
