"""What a model was trained to do, and on which rows. Training stores it, and all later commands read it."""
