"""The actions of the chains, and the recurring actions."""
