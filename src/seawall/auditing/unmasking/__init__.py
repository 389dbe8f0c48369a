"""Probes that detect masked gradients, and guides that get round them."""
