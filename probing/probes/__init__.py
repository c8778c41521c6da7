"""Estimators, and the solver that fits many folds at once."""
