"""From a data set's name to its rows: `sources` finds the files, and `readers` reads each by its kind."""
