"""What a graph is, whatever the plan: its dimensions, attention, layers and trunk."""
