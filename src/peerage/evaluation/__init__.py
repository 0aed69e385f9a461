"""Evaluation, routing inspection and plots for a trained model."""
