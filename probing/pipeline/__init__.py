"""`lodo run`: the whole job, from one config to results, a detector and a report."""
