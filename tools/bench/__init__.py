"""graphshard against its peers, on two cores. docs/performance.md gives the method (Linux only)."""
