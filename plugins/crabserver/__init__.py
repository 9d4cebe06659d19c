"""The crabserver front end: its task records, its REST interface and what the `crab` client reads."""
