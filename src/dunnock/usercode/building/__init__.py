"""A module with its weights: a `Built`. It has one of three sources.

    from_code.py    `--code`, with `choosing.py` for the class and `tokenizers.py` for the code's
                    own tokenizer; `pickled.py` if the module was saved whole
    huggingface.py  a folder that transformers can load
    live.py         a module that the caller has built

`weights.py` serves all three.
"""
