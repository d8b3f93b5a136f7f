"""The built-in datasets and their file formats."""
