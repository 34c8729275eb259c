"""From flags and YAML to settings: `flags` -> `spellings` -> `checks` -> `settings`."""
