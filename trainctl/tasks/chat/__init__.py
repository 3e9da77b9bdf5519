"""Fine-tuning chat models: on dialogues, and on preferences between replies."""
