"""Text: tokenizers, preprocessing and corpora for language models."""
