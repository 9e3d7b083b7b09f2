"""Patched transformers models against stock ones: `python -m bench.patched`."""
