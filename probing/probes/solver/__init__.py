"""Many logistic regressions on one matrix, solved together."""
