"""A drafter of your own: it guesses from phrases that you expect to come up."""

from collections.abc import Sequence

from forecheck import Engine


class Phrasebook:
    """After any token of a phrase, it guesses the rest of that phrase."""

    def __init__(self, phrases: list[list[int]]) -> None:
        self.rest_after = {token: phrase[i + 1 :] for phrase in phrases for i, token in enumerate(phrase)}

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        return self.rest_after.get(tokens[-1], [])[:limit]


def demonstrate(engine: Engine) -> None:
    drafter = Phrasebook([engine.encode(" Tuesday, Wednesday, Thursday, Friday, Saturday")])
    result = engine.generate("The days of the week are Monday,", drafter=drafter, temperature=0, max_tokens=12)
    print(result.text)
    print(f"{result.stats.accepted} of {result.stats.drafted} guesses accepted")


if __name__ == "__main__":
    demonstrate(Engine("HuggingFaceTB/SmolLM2-135M-Instruct", draft=None))
