"""Turns what jobs ask for into the submit commands that decide where they run."""
