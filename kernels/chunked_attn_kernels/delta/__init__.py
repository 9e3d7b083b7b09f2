"""The delta rule with one gate for each head, or none.

In a tile, with S the state before it and γ and τ the decays from its start and to its end:

    errors      e = v - γ k S
    residuals   r = U e            U = (I + M diag(β))⁻¹, with M the strictly lower part of k kᵀ * D
    S <- exp(G_last) S + (τ β k)ᵀ r

A residual is what is still missing from a value after the tile's earlier writes. The rest is the plain
operator, with β r for its values.
"""
