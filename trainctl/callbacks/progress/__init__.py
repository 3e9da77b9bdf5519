"""What every run shows on the terminal."""
