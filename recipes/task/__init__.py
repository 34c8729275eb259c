"""What a model was trained to do, and on which rows. Training stores this, and all later commands read it.

record.py          recipe.json, which says how the model was prompted and loaded
train_rows.py      recognises the rows that the model was trained on
held_out_rows.py   finds the rows that its run held out for evaluation
"""
