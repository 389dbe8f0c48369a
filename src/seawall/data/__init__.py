"""Labelled images, from a name, a path or Python objects."""
