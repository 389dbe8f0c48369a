"""Threat models, with one file for each norm."""
