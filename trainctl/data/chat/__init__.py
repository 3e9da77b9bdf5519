"""Dialogues and preferences between replies, as data for a chat model."""
