"""Next-token prediction and text generation."""
