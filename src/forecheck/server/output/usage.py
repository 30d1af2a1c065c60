"""Adds up the statistics of a request's answers."""

from collections.abc import Sequence

from forecheck import Stats
from forecheck.server.parsing.body import Json


class Usage:
    """A request's token counts and timings. A prompt counts once, however many choices it has."""

    def __init__(self, answers: Sequence[Stats], choices: int) -> None:
        prompts = [answers[start : start + choices] for start in range(0, len(answers), choices)]
        self._answers = answers
        self.prompt = sum(group[0].prompt_tokens for group in prompts)
        self.cached = sum(min(stats.cached_tokens for stats in group) for group in prompts)
        self.generated = sum(stats.generated_tokens for stats in answers)

    def counts(self) -> Json:
        drafted = sum(sum(stats.drafted_by.get("prediction", ())) for stats in self._answers)
        accepted = sum(sum(stats.accepted_by.get("prediction", ())) for stats in self._answers)
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }

    def extra_fields(self) -> Json:
        """The fields that Forecheck adds to a reply: llama.cpp's `timings`, and any `caveats`."""
        answers, computed = self._answers, self.prompt - self.cached
        # An answer's first token comes from the prefill, so it is no part of the decoding rate.
        decoded = max(0, self.generated - len(answers))
        timings = {
            "cache_n": self.cached,
            **_phase_timings("prompt", computed, computed, max(stats.prefill_seconds for stats in answers)),
            **_phase_timings("predicted", self.generated, decoded, max(stats.decode_seconds for stats in answers)),
            "draft_n": sum(stats.drafted for stats in answers),
            "draft_n_accepted": sum(stats.accepted for stats in answers),
        }
        return {"timings": timings, **caveats(answers[0])}


def caveats(stats: Stats) -> Json:
    """The fields that say when an answer is not the model's own to the whole prompt. Usually there are none."""
    fields = {"lossy": stats.lossy, "truncated_messages": stats.truncated_messages}
    return {name: value for name, value in fields.items() if value}


def _phase_timings(name: str, count: int, timed: int, seconds: float) -> Json:
    return {
        f"{name}_n": count,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed if timed else 0.0,
        f"{name}_per_second": timed / seconds if seconds else 0.0,
    }
