"""What callers hand to an operation, and the checked form in which a back end receives it."""
