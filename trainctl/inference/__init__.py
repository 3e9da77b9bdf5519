"""Prediction and export with a trained model."""
