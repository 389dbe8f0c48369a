"""Networks that map pixels to scores."""
