"""Ways to get a user's grid proxy."""
