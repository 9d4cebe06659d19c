"""Prints a measure beside its baseline and its target."""


def at_most(limit):
    return f"at most {limit:g}", lambda ratio: ratio <= limit


def at_least(limit):
    return f"at least {limit:g}", lambda ratio: ratio >= limit


def row(what, ours, baseline, unit, target):
    (wanted, meets), ratio = target, ours / baseline
    figures = f"{ours:>9.2f} /{baseline:>8.2f} {unit:<8}= {ratio:5.2f}x"
    print(f"{what:<46}{figures}  {wanted}: {'met' if meets(ratio) else 'MISSED'}", flush=True)
