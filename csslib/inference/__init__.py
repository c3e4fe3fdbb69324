"""Prediction with a trained network: sliding windows, calibration and evaluation."""
