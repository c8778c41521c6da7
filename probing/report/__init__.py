"""Figures and pages. No statistic is computed here."""
