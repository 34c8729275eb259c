"""Turn data files into the tokens that a trainer gets.

`load.load_data` is the entry point. A row passes through these parts, in this order:

    read/          reads files as rows, and applies --map to them
    rows/          recognises a row's columns, and converts it to TRL's form
    selection.py   mixes, holds out and samples rows
    render/        applies the chat template
    formats/       makes the token columns that one kind of recipe trains on
    splits/        holds the result for the trainer: cached, streamed, or as windows of a tokenised corpus

copies/ writes a data file again without some of its rows, for `audit --write_clean`.
"""
