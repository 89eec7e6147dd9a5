"""Compares the variance of estimators."""
