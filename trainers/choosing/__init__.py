"""Find how likely a model is to continue a prompt with each of some choices, such as a classifier's labels.

tree.py      stores the choices' tokens as a prefix tree, and decides which of its branches must be scored
runners.py   has the model score those branches
batches.py   `choice_log_probs`, which does that for many prompts. Start reading here.
"""
