"""Stock losses over MLPs, with their gradients, as short lists of native calls."""
