"""The parts of `overhead.py`: its plan, one measurement, and the results as a file, a table and a plot."""
