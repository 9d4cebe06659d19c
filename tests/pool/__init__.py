"""Tests with real workers on a real HTCondor pool."""
