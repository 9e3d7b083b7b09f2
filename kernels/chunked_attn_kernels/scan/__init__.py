"""Kernels that walk a segment tile by tile, with a flat state in registers."""
