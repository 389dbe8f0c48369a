"""The defences, one to a folder. `catalogue` finds them."""
