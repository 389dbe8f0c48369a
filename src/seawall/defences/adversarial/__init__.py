"""Adversarial training of one network: PGD training and TRADES."""
