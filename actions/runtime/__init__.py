"""Code that runs on schedds and execute nodes: standard library of Python 3.9 only."""
