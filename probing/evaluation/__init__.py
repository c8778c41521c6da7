"""Splits, metrics, intervals, thresholds and calibration."""
