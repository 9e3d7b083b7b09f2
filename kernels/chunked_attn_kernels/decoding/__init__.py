"""Decoding: one token a row (step.py), or a few (steps.py), with the state updated in place."""
