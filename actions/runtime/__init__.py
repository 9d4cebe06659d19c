"""Code for schedds (Python 3.9) and, in `job`, for execute nodes (Python 3.6). Standard library only."""
