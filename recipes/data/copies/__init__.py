"""Copy a data set without some of its rows, in its own format. `recipes audit --write_clean` uses this.

    copying.py       `DataCopy`: refuses what can't be copied, writes the copy, and reads it back
    originals.py     the files to copy, and where each of their rows is
    text_files.py    JSON Lines, CSV and plain text, with json_text.py for rows inside a JSON array
    arrow_files.py   Parquet, Arrow and Feather
    workbooks.py     xlsx

Rows are cut out of the original, and the rest is never converted, so 007 and 1.10 keep their spelling. Nothing in this
package may import torch.
"""
