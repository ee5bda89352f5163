"""From a trace to the values of a plan."""
