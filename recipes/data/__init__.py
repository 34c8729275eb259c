"""From files to tokens: `read` -> `shapes` -> `selection` -> `encode`, with one of `formats` -> one of `splits`."""
