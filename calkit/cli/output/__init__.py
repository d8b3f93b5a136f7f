"""What `calkit apply` writes."""
