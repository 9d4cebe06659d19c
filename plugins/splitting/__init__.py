"""Splitting algorithms."""
