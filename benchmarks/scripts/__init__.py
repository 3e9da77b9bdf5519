"""What the rows run as whole commands."""
