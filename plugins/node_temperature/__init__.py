"""Published calibrators that give each node a temperature of its own."""
