"""What a model was trained to do, and on which rows. Training stores this, and all later commands read it.

record.py          `Task`, the content of recipe.json: the template, columns, system prompt, labels, tools and so on
writing.py         makes the task of a model that is being trained, and saves it with the model
inheriting.py      gives a later training stage the settings of the stage before it
prompting.py       turns rows into prompts as the model's training did
in_memory.py       finds the task of a model object that hasn't been saved
train_rows.py      recognises the rows that the model was trained on
eval_data.py       stores and finds the rows that a run was evaluated on, with the path of their data
held_out_rows.py   holds out the same rows of some data as an earlier run did
"""
