"""Turns what a schedd shows into the states of jobs and rounds."""
