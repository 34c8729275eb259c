"""One `Split` for each way of holding rows."""
