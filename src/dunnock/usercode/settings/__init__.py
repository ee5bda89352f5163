"""Finding the settings that a model was trained with.

The code asks for each by name, as a constant, an argument or a field of its config. A trial builds
the module with one set of answers, on the meta device, and its shapes show which to change.

    answers.py        where each answer comes from, in order of trust
    config_files.py   what the checkpoint and the files near it record
    arguments.py      calls a constructor with answers
    config_reads.py   what the code reads from its config
    saved_objects.py  arguments that were objects in training
    shapes.py         compares a module's tensors with the checkpoint's
    trials.py         one attempt at building
    solving.py        the search for an attempt that fits
    advice.py         what the user is told, and asked for
    adapters.py       functions to copy when all else fails
"""
