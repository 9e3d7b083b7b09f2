"""The matrices between tiles: nodes, buckets and final states, and their gradients."""
