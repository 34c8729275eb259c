"""From flags and YAML to typed settings: `flags` -> `spellings` -> `dependents` -> `settings` -> `checks`."""
