"""From a user's PyTorch code to a module that holds its weights, and one way to call it.

Start at `opening.py`. Its result is the `UserModel` of `model.py`, which is all that capture and
the module back end see. The steps, each of which uses only those before it:

    importing/  runs the user's files, but none of their training or sampling
    settings/   finds the values that make a constructor give the checkpoint's tensors
    building/   picks the class, builds it and loads the weights
    calling/    learns how the module is called, by calling it

They share `guard.py`, which surrounds every call into the user's code, `setting_names.py`,
`libraries.py` and `python_files.py`. Those four import no PyTorch.
"""
