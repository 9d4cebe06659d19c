"""What a site swaps."""
