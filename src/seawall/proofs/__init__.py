"""Proofs of robustness: from a model to a graph, bounds on the graph, and branch and bound."""
