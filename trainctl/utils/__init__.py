"""Helpers that know nothing of training: errors, messages, secrets, lazy imports and nested containers."""
