"""The kernels that only the delta rule needs.

A tile's transition is now a K x K matrix, P = exp(G_last) I - K_dᵀ R K_g, with R = inverse * diag(beta),
K_g = k exp(G) and K_d = k exp(G_last - G). So a link cannot reach a tile by a scalar decay: it is swept
through the segment, and each tile gets its own copy in `TileStates`. The linear-attention kernels do
the rest.
"""
