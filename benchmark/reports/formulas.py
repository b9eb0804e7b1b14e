"""Finds the formulas in a label: those between dollar signs that both matplotlib and plain LaTeX can typeset."""

import functools
import re

from matplotlib.mathtext import MathTextParser

from ..common.tables import FORMULA, plain

COMMANDS = re.findall(
    r"\w+",
    """alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi varpi rho varrho
    sigma varsigma tau upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega
    times cdot div pm mp ast star circ bullet oplus otimes odot cap cup wedge vee neg setminus dagger
    leq geq le ge neq ne ll gg approx sim simeq equiv propto in subset subseteq perp parallel mid
    to rightarrow leftarrow leftrightarrow Rightarrow Leftarrow uparrow downarrow mapsto
    infty partial nabla ell prime emptyset forall exists top ldots cdots dots langle rangle lfloor rfloor lceil rceil
    sum prod int log ln exp min max arg sin cos tan tanh lim sup inf det quad left right
    frac sqrt hat bar tilde vec dot ddot widehat widetilde overline mathrm mathbf mathit mathcal mathsf mathtt""",
)
_ALLOWED = re.compile(
    rf"(?:\\(?:{'|'.join(COMMANDS)})(?![A-Za-z])|\\[,;!%_{{}}|]|[A-Za-z0-9 +*/=<>()\[\]{{}}^_.,:;!?|'-])+"
)
# matplotlib lets these pass and LaTeX does not: a script of a script, a script's bare command with arguments, a prime
# after a superscript, and TeX's ^^ notation.
_NOT_LATEX = re.compile(
    r"[_^] *(?:[_^'}]|$|\\(?:sqrt|left|log|ln|exp|min|max|arg|sin|cos|tanh?|lim|sup|inf|det)\b)|\^.*'"
)


@functools.cache
def is_formula(text: str) -> bool:
    """`text` includes its dollar signs."""
    if not _ALLOWED.fullmatch(text[1:-1]) or _NOT_LATEX.search(text[1:-1]):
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
