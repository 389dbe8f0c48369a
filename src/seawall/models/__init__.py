"""A user's model behind one plain interface, whatever it returns and whatever state it is in."""
