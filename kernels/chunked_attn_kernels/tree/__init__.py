"""Kernels that take one tile each, and read its past from stored links."""
