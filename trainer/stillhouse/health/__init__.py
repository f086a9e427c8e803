"""Gradient statistics, the guard, logs and reports."""
