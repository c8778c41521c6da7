"""Quicker code for the steps of a stock model. Nothing here changes what is computed."""
