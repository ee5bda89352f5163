"""One run of a module, written down as what each position computes."""
