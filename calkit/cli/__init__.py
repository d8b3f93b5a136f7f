"""The `calkit` command. Modules here import heavy libraries inside their functions only."""
