"""Questions about images, with their answers: VQAv2, or a table."""
