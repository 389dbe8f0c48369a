"""Pages and tables, rendered from saved results."""
