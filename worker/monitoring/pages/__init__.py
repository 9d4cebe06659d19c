"""Pages about CRAB tasks inside Flower. They read Redis, and none of Flower's own data."""
