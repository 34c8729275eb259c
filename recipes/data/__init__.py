"""From files to tokens: `sources` -> `readers` -> `shapes` -> `selection` -> `encoders` -> `prepare` or `stream`."""
