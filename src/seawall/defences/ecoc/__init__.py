"""Ensembles with an error-correcting output code (Philippon and Gagné, 2023)."""
