"""The files of a DAG, and the ads on it and its nodes."""
