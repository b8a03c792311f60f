"""Figures, widgets and reports."""
