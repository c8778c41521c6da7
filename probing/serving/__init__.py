"""`lodo serve`: a detector behind a page and a JSON endpoint."""
