"""Learning how a module is called, by calling it.

examining.py    the steps, from a `Built` to a `UserModel`
conventions.py  the calls that might work, and where their logits might be
prober.py       tries them, and keeps the best
stepping.py     the module's own way to carry state from token to token
chunks.py       a `forward` that takes only multiples of some length
context.py      the longest text that it takes
snapshot.py     undoes what a call has left on the module
"""
