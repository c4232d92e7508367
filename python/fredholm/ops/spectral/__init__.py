"""The ops that transform to a basis and back, and the layers fused with them."""
