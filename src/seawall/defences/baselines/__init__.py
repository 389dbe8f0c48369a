"""Models with no defence: one network, or several that vote."""
