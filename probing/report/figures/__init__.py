"""Each plot is a function that returns a matplotlib Figure: save it with `figure.savefig("name.pdf")`."""
