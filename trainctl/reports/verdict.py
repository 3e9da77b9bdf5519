"""Which run won, and the sentence that says so."""

from trainctl.reports.results import Result, means, metrics_of
from trainctl.reports.tables import MOST_KEY_COLUMNS, assignments, score, spread


def winner(results: list[Result]) -> Result | None:
    """The best finished run of the ranked `results`; with repeats, the best of those with the best mean."""
    if len(metrics_of(results)) != 1:
        return None
    first = groups[0].results[0] if (groups := means(results)) else results[0]
    return first if first.status == "finished" and first.best is not None else None


def verdict(results: list[Result]) -> str:
    """Names the winner of the ranked `results`, or says why there is none."""
    if len(metrics_of(results)) > 1:
        return "No winner: the runs monitor different metrics."
    if (best := winner(results)) is None:
        return "No winner: no run has finished with a score."
    if groups := means(results):
        top = groups[0]
        name = assignments(top.values) if 0 < len(top.values) <= MOST_KEY_COLUMNS else f"{best.name} and its repeats"
        count = f"{len(top.scores)} of {len(top.results)} runs finished"
        return f"Best: {name}, with a mean {best.metric} of {spread(top)} ({count}). Its best run is {best.name}."
    keys = f" ({assignments(best.values)})" if 0 < len(best.values) <= MOST_KEY_COLUMNS else ""
    tied = [each.name for each in results[1:] if each.status == "finished" and each.best == best.best]
    tie = f" It ties with {', '.join(tied)}." if tied else ""
    return f"Best: {best.name}{keys}, with {best.metric} {score(best.best)}.{tie}"
