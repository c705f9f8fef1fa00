"""Einsum equations in their plainest form."""

from __future__ import annotations

import string

from bisect_trt.graph.site import Site, require


def plain_terms(site: Site) -> tuple[list[str], str]:
    """The inputs' terms and the result's, in lower case and with no ellipsis."""
    left, arrow, result = "".join(site.attribute("equation").split()).partition("->")
    terms = left.split(",")
    require(len(terms) == len(site.inputs))
    letters = sorted(set(left) - set(",."))
    if not arrow:
        ellipsis = "..." if "..." in left else ""
        result = ellipsis + "".join(c for c in letters if left.count(c) == 1)

    widths = [
        site.rank(tensor) - len(term.replace("...", "")) if "..." in term else 0
        for term, tensor in zip(terms, site.inputs, strict=True)
    ]
    free = [letter for letter in string.ascii_lowercase if letter not in letters]
    capitals = [letter for letter in letters if letter.isupper()]
    require(len(capitals) + max(widths) <= len(free))
    lower = {letter: letter.lower() for letter in capitals if letter.lower() in free}
    free = [letter for letter in free if letter not in lower.values()]
    lower.update({letter: free.pop() for letter in capitals if letter not in lower})
    batch = "".join(free[: max(widths)])

    def plain(term: str, width: int) -> str:
        return term.translate(str.maketrans(lower)).replace("...", batch[len(batch) - width :])

    return list(map(plain, terms, widths)), plain(result, len(batch))
