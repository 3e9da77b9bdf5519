"""Using a trained model: predicting, scoring class by class, and exporting."""
