"""What a recipe is made of.

recipe.py     `Recipe`: what a recipe says about itself
resolve.py    how its flags become `Settings`
job.py        `Job`: the settings, models and data that its factory builds a trainer from
hooks.py      `Hooks`: how it adds a reference model, metrics or callbacks to a run
"""
