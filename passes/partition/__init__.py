"""The passes that turn those decisions into one graph of local ops and collectives."""
