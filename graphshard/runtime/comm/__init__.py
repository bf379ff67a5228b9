"""Communication among ranks: the transports, and the collectives on them."""
