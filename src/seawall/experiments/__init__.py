"""The papers' tables and figures, as `seawall reproduce` runs them."""
