"""Running a graph on one rank."""
