"""`export`: traces every path of a model, and merges the paths into one program."""
