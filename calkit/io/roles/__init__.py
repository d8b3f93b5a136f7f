"""From tables and arrays to scores, features, labels, edges and sets of nodes."""
