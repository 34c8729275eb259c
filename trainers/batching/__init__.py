"""How a trainer's rows are put into batches, and how many optimizer steps that gives."""
