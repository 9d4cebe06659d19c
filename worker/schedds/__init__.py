"""The directory of schedds, and which of them takes a round."""
