"""Does the verdict order sets of samples as KID does?"""

from itertools import permutations

from scipy.stats import spearmanr

# In standard errors of the difference.
CLEAR = 2


def disagreements(merits, kids):
    """`kids` has, for each set, an `Estimate` by each feature model.

    Returns the pairs (better, worse) that every model clearly orders, and those of them that the merits reverse.
    """
    clear = []
    for better, worse in permutations(merits, 2):
        leads = [theirs.less(ours) for ours, theirs in zip(kids[better], kids[worse], strict=True)]
        if all(lead.value > CLEAR * lead.error for lead in leads):
            clear.append((better, worse))
    return clear, [(better, worse) for better, worse in clear if merits[better] <= merits[worse]]


def report(merits, kids):
    clear, reversed_ = disagreements(merits, kids)
    agreement = spearmanr([-merit for merit in merits.values()], [kids[name][0].value for name in merits]).statistic
    lines = [
        f"KID clearly orders {len(clear)} pairs of sets, and the verdict's merit reverses {len(reversed_)} of them. "
        f"Their rank correlation is {agreement:.2f}."
    ]
    return "\n".join([*lines, *(f"  KID prefers {better} to {worse}." for better, worse in reversed_)])
