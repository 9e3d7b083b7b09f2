"""What every layer shares: the calling convention, one call's sequences, and the cache."""
