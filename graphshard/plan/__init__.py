"""Plans: what users write, and the strategies that mesh axes bring."""
