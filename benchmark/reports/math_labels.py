"""Finds the formulas in a label: those between dollar signs that both matplotlib and plain LaTeX can typeset."""

import functools
import re

from matplotlib.mathtext import MathTextParser

from ..common.table_formats import FORMULA, plain

SYMBOLS = re.findall(
    r"\w+",
    """alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi varpi rho varrho
    sigma varsigma tau upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega
    times cdot div pm mp ast star circ bullet oplus otimes odot cap cup wedge vee neg setminus dagger
    leq geq le ge ll gg approx sim simeq equiv propto in subset subseteq perp parallel mid
    to rightarrow leftarrow leftrightarrow Rightarrow Leftarrow infty partial nabla ell prime emptyset forall top""",
)
OPERATORS = re.findall(
    r"\w+",
    """neq ne mapsto uparrow downarrow ldots cdots dots langle rangle lfloor rfloor lceil rceil left right quad
    sum prod int log ln exp min max arg sin cos tan tanh lim sup inf det frac sqrt""",
)
FONTS = ["mathrm", "mathbf", "mathit", "mathcal", "mathsf", "mathtt"]
ACCENTS = ["hat", "bar", "tilde", "vec", "dot", "ddot", "widehat", "widetilde", "overline"]


def _one_of(names: list[str]) -> str:
    return rf"\\(?:{'|'.join(names)})(?![A-Za-z])"


# Stricter than matplotlib, where LaTeX is: a script or an accent takes a group or a single symbol.
_ARGUMENT = rf"(?= *(?:[{{A-Za-z0-9+*-]|{_one_of(SYMBOLS + FONTS)}))"
_TOKENS = [_one_of(SYMBOLS + OPERATORS + FONTS), f"(?:[_^]|{_one_of(ACCENTS)}){_ARGUMENT}", r"\\[,;!%_{}|]"]
_ALLOWED = re.compile(rf"(?:{'|'.join(_TOKENS)}|[A-Za-z0-9 +*/=<>()\[\]{{}}.,:;!?|'-])+")


@functools.cache
def is_formula(text: str) -> bool:
    """`text` includes its dollar signs."""
    if not _ALLOWED.fullmatch(text[1:-1]) or re.search(r"\^ *(\{.*\}|\\\w+|.) *'", text):  # a prime on a power
        return False
    try:
        MathTextParser("path").parse(text)
    except (ValueError, RecursionError):
        return False
    return True


def formulas_in(label: str) -> set[str]:
    return {found for line in label.splitlines() for found in FORMULA.findall(plain(line)) if is_formula(found)}


def for_matplotlib(label: str) -> tuple[str, bool]:
    """The text to draw, and whether it is to be parsed for formulas. Other dollar signs are then escaped."""
    lines, formulas = list(map(plain, label.splitlines())), formulas_in(label)
    if formulas:
        parts = (FORMULA.split(line) for line in lines)
        lines = ["".join(part if part in formulas else part.replace("$", r"\$") for part in line) for line in parts]
    return "\n".join(lines), bool(formulas)
