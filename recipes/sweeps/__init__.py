"""The parts of `recipes sweep`.

grid.py         reads --grid
sweeping.py     plans the trials, has them trained, and names the best
trials.py       one trial: a run with one combination of the grid's values
processes.py    trains trials in processes of their own, one on each GPU
ranking.py      ranks the finished trials, and says how sure that ranking is
curves.py       draws curves.png
"""
