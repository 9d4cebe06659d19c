"""A task's outputs and its jobs' logs, as the commands and Flower's pages show them."""
