"""Attacks as plain functions. For a robust accuracy to publish, use `seawall.audit`: no single attack is enough."""

from seawall.attacks.functions import apgd, carlini_wagner, fgsm, pgd, square

__all__ = ["apgd", "carlini_wagner", "fgsm", "pgd", "square"]
