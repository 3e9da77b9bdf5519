"""ViLT (arXiv 2102.03334) with missing-aware prompts (arXiv 2303.03369)."""
