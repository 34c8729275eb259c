"""Turn flags, a YAML file or Python values into settings dataclasses.

`recipes/core/resolve.py` shows the steps in order. `arguments.py` has the settings that all recipes share.
"""
