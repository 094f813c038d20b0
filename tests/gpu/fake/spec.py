"""Holds a fake class to the pybind11 class that it stands in for."""

import inspect
import re


def mismatches(fake, real, ignore=()):
    """What `fake` offers that `real` does not, by name or by the names of its parameters."""
    found = []
    for name, member in vars(fake).items():
        if (name.startswith("_") and name != "__init__") or name in ignore:
            continue
        if not hasattr(real, name):
            found.append(f"{real.__name__} has no {name}")
        elif inspect.isfunction(member) and name != "__init__":
            ours = list(inspect.signature(member).parameters)
            if ours not in _overloads(getattr(real, name), name):
                found.append(f"{real.__name__}.{name} does not take {ours}")
        elif name != "__init__" and inspect.isroutine(getattr(real, name)):
            found.append(f"{real.__name__}.{name} is a method")
    return found


def _overloads(method, name):
    signatures = re.findall(rf"(?m)^(?:\d+\. )?{name}\((.*)\) ->", method.__doc__)
    return [re.findall(r"(?:^|, )(\w+): ", signature) for signature in signatures]


class Strict:
    """Like a pybind11 object, it takes no new attributes."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(name)
        super().__setattr__(name, value)
