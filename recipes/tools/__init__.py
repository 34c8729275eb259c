"""The work of the commands `generate`, `chat`, `export`, `merge` and `push`.

A command's own module, such as recipes/chat.py, has only its flags, so that --help needs no heavy library. The code
here imports that module only for type annotations, since under `python -m` it is already loaded as `__main__`.
"""
