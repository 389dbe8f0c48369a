"""The defences, as plain PyTorch modules."""
