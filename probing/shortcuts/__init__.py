"""Which features a probe leans on, and which of them only identify a dataset."""
