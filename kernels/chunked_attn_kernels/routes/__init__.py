"""The launches of each route, in order. Host code only."""
