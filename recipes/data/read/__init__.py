"""Turn a data set's name into its rows. `sources` finds the files, and `readers` reads each file by its format.

Nothing in this package may import torch, because `recipes audit` without a model must run without it. openpyxl, pandas
and `datasets` are slow to import, so they are imported only when the data needs them.
"""
