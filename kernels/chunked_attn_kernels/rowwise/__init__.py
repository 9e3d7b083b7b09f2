"""Passes in which each token is on its own."""
