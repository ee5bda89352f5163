"""Importing a user's files without the work that they would do as scripts. No file is changed.

project.py       the import hook, which keeps each project apart from all else
locating.py      the name and the folders under which a file is imported
top_level.py     which of a file's statements are to run
execution.py     runs those one at a time, and outlives the ones that fail
portability.py   rewrites them for the CPU and float32
asking.py        rewrites their constants, so that settings can replace them
stand_ins.py     for libraries that are not installed
opened_files.py  what the code has read, for the cache to watch
"""
