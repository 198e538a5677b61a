"""Detects changes to the functions and classes of torch."""

import sys


def snapshot_torch():
    """Returns every function and class member of torch's loaded modules."""
    members = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "torch" and type(module) is type(sys):
            for key, value in list(vars(module).items()):
                if callable(value):
                    members[name, key] = value
                if type(value) is type and value.__module__ == name:
                    members.update({(name, key, k): v for k, v in vars(value).items()})
    return members


def find_differences(before, after):
    """Returns the keys whose values differ between the snapshots `before` and `after`."""
    return [key for key in before | after if before.get(key) is not after.get(key)]
