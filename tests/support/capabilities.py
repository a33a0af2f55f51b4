"""The capability walk, for either host: every claim that a backend makes must be proved."""

import inspect

import torch


def capabilities(*classes):
    """The public members that say what a class supports: flags, predicates, and whatever is so named."""

    def is_capability(name, member):
        returns = getattr(member, "__annotations__", {}).get("return") if inspect.isroutine(member) else None
        return isinstance(member, bool) or returns in (bool, "bool") or "support" in name

    members = (member for each in classes for member in inspect.getmembers(each))
    return sorted({name for name, value in members if name[0] != "_" and is_capability(name, value)})


def claims(subject, interface, arguments):
    """What `subject` says yes to, as `(name, arguments)`, read as the host's `interface` declares it.

    `subject` is a class or an instance, whichever the host reads. `arguments` lists the calls to try for
    each method that takes any. An answer that is a list or None is a claim too, often of "any".
    """
    found = []
    for name in capabilities(interface, subject if inspect.isclass(subject) else type(subject)):
        member = getattr(subject, name)
        if callable(getattr(interface, name, member)):
            assert callable(member), f"{name} is an attribute that shadows a method"
            answers = [(given, member(*given)) for given in arguments.get(name, [()])]
        else:
            is_code = callable(member) or isinstance(member, property)
            assert not is_code, f"{name} is read as an attribute, so this method is always true"
            answers = [((), member)]
        found += [(name, given) for given, answer in answers if answer is not False]
    return found


def walk(subject, interface, proofs, arguments):
    """Call `proofs[name](*arguments)` for each claim, and return the names of those claimed."""
    found = claims(subject, interface, arguments)
    unproved = sorted({name for name, _ in found} - proofs.keys())
    assert not unproved, f"no proof for {', '.join(unproved)}"
    for name, given in found:
        try:
            proofs[name](*given)
        except Exception as error:
            raise AssertionError(f"{name}{given} is claimed, but its proof fails") from error
    return {name for name, _ in found}


def prove(result, wanted, if_ignored, tolerance=0.03):
    """`result` is `wanted`, in a case that tells `wanted` from what ignoring the feature would give."""
    assert (wanted - if_ignored).abs().max() > 4 * tolerance, "this case proves nothing"
    torch.testing.assert_close(result.double(), wanted, atol=tolerance, rtol=0)
