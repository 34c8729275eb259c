"""The names of the metrics that this package's trainers log in addition to TRL's."""

# The cross-entropy of the held-out preferences under the model's rewards. It is comparable between loss types.
PREFERENCE_LOSS = "preference_loss"
# The share of prompts whose sampled answers all got the same reward, so that the model learnt nothing from them.
IDLE_GROUPS = "groups_without_advantage"
