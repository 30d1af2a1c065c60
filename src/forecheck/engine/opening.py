"""Puts a request together from its settings."""

from forecheck.checkpoints.checkpoint import Checkpoint
from forecheck.drafting.auto import AutoPlanner
from forecheck.drafting.chain import ChainPlanner
from forecheck.drafting.lookup import Lookup
from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.planner import Planner
from forecheck.drafting.prediction import Prediction
from forecheck.drafting.rails import Rails
from forecheck.drafting.sources import Source, UserSource
from forecheck.engine.answer import Answer
from forecheck.engine.loading import Models
from forecheck.engine.options import Settings
from forecheck.engine.request import Request
from forecheck.engine.tally import Tally
from forecheck.engine.texts import Texts
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import Match, Rejection, Rule, Threshold
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.encoding import encode
from forecheck.text.stops import StopScanner
from forecheck.text.structured.markup import Dialect
from forecheck.text.structured.parser import AnswerParser


def open_request(models: Models, texts: Texts, tokens: list[int], dialect: Dialect, settings: Settings) -> Request:
    """It touches no backend, so any thread may call it."""
    checkpoint, room = models.checkpoint, models.info.context - len(tokens)
    end_tokens = _end_tokens(checkpoint, settings)
    constraint = texts.constraint(settings.structure, dialect, end_tokens)
    penalties, rule = Penalties(settings.sampling, tokens, models.info.vocab_size, constraint), _rule(settings)
    sampler = models.sampler(penalties, rule, settings.logprobs)
    answer = Answer(
        Detokenizer(checkpoint.tokenizer, tokens, texts.spelled_tags(settings.structure, dialect)),
        AnswerParser(settings.structure, dialect),
        StopScanner(settings.stops),
        end_tokens=end_tokens,
        limit=min(room, settings.max_tokens or room),
    )
    model, draft = None, models.draft
    # Neither the first token nor the last is ever guessed.
    if draft and settings.chain_length != 0 and settings.drafter is None and answer.limit > 2:
        model = ModelDrafter(tokens, draft.empty_text(), draft.costs, models.draft_context, draft.takes_trees, sampler)
    planner = _planner(models, settings, model, Rails(constraint), len(tokens))
    tally = Tally(len(tokens), lossy=isinstance(rule, Threshold))
    cache = models.target.empty_text()
    return Request(tokens, cache, planner, penalties, sampler, answer, tally, settings.prompt_logprobs)


def _end_tokens(checkpoint: Checkpoint, settings: Settings) -> set[int]:
    """A special token has no text, so a stop string that spells one is matched by its id."""
    added = checkpoint.tokenizer.get_added_tokens_decoder() if settings.stops else {}
    spelled = {i for i, token in added.items() if token.special and token.content in settings.stops}
    return spelled if settings.ignore_eos else spelled | checkpoint.end_tokens


def _rule(settings: Settings) -> Rule:
    if settings.threshold is not None:
        return Threshold(settings.sampling, settings.seed, settings.threshold)
    # At temperature 0 the two exact rules are one.
    if settings.accept == "rejection" and settings.sampling.temperature > 0:
        return Rejection(settings.sampling, settings.seed)
    return Match(settings.sampling, settings.seed)


def _planner(
    models: Models, settings: Settings, model: ModelDrafter | None, rails: Rails, prompt_length: int
) -> Planner:
    length, checkpoint = settings.chain_length, models.checkpoint
    if length == 0:
        return ChainPlanner(0, None, [], rails)
    # The first to guess a token gets the credit for it.
    sources: list[Source] = []
    if settings.prediction:
        expected = encode(checkpoint.tokenizer, settings.prediction).ids
        sources.append(Prediction([i for i in expected if i < models.info.vocab_size], prompt_length))
    if settings.drafter is not None:
        sources.append(UserSource(settings.drafter, models.info.vocab_size))
    elif length is None or model is None:
        sources.append(Lookup())
    if length is None:
        return AutoPlanner(models.target.takes_trees, model, sources, rails)
    return ChainPlanner(length, model, sources, rails)
