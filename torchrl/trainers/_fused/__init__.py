"""The fast lanes of training: fused updates, and whole rounds of them."""
