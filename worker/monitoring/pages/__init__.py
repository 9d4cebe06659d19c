"""Pages about CRAB tasks inside Flower. They are built from the store, and know nothing of its rows."""
