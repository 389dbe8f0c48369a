"""One training loop, and the runs that it stores. The defences supply what it trains."""
