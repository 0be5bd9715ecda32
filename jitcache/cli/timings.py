"""Prints a winner, and the timings that it won by."""

from ..cubin import Tuning
from ..tuning.candidates import describe_candidate, problem_values
from ..tuning.ranking import DEFAULT
from .output import pairs, table


def problem_text(tuning: Tuning) -> str:
    problem = tuning["problem"]
    return f"{pairs(problem_values(problem)) or 'any call'} on {problem['gpu']}"


def winner_text(tuning: Tuning) -> str:
    return describe_candidate(tuning["trials"][tuning["winner"]]["candidate"])


def timings_table(tuning: Tuning) -> str:
    """The fastest comes first, and the dropped ones last."""
    rows = []
    for number, trial in enumerate(tuning["trials"]):
        roles = ["winner"] * (number == tuning["winner"]) + ["default"] * (number == DEFAULT)
        reason = " ".join((trial["dropped"] or "").split("\n")[:2])
        note = f"dropped: {reason}" if reason else ", ".join(roles)
        time, candidate = trial["microseconds"], describe_candidate(trial["candidate"])
        row = (f"{time:.2f}" if time else "", str(trial["runs"] or ""), candidate, note)
        rows.append((time or float("inf"), number, row))
    return table([("us", "runs", "candidate", ""), *(row for *_, row in sorted(rows))], range(2))
