"""A gate for each channel: from q, k, g and beta to a tile's prepared matrices, and back."""
