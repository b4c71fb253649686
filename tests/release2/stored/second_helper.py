"""A module beside `second_plugin.py`. Its code is in those runs' ids too, so never edit it."""


def shrinkage(values):
    return values.square().sum()
