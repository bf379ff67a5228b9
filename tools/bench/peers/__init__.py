"""How each tool is set up and run. A module a tool, so that a process loads only its own."""
