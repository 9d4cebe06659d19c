"""Prints a measure beside its baseline and its target."""


def at_most(limit):
    return f"at most {limit:g}", lambda ratio: ratio <= limit


def row(what, ours, baseline, unit, target=None):
    ratio = ours / baseline
    line = f"{what:<46}{ours:>9.2f} /{baseline:>8.2f} {unit:<8}= {ratio:5.2f}x"
    if target:
        wanted, meets = target
        line += f"  {wanted}: {'met' if meets(ratio) else 'MISSED'}"
    print(line, flush=True)
