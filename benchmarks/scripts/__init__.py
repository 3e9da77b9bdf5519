"""What the rows run as whole commands. The Lightning scripts import nothing of trainctl."""
