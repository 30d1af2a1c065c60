"""Builds requests from prompts and settings, before they reach the engine's worker thread."""

import secrets
from array import array
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from forecheck.backends.boundaries import ReuseBoundaries
from forecheck.drafting.planner import Planner
from forecheck.drafting.proposers.base import Proposer
from forecheck.drafting.proposers.block import BlockProposer
from forecheck.drafting.proposers.draft_model import DraftModelProposer
from forecheck.drafting.proposers.head import HeadProposer
from forecheck.drafting.proposers.lookup import LookupProposer
from forecheck.drafting.proposers.prediction import PredictionProposer
from forecheck.drafting.proposers.shared_lookup import SharedLookupProposer
from forecheck.drafting.proposers.translated import TranslatedProposer
from forecheck.drafting.proposers.user import UserProposer
from forecheck.drafting.tree_constraint import TreeConstraint
from forecheck.engine.decoding.answer import Answer
from forecheck.engine.decoding.metrics import RequestMetrics
from forecheck.engine.decoding.request import Request
from forecheck.engine.decoding.text_processor import TextProcessor
from forecheck.engine.decoding.thinking_budget import ThinkingBudget
from forecheck.engine.forking import fork_guard
from forecheck.engine.loading.models import Models
from forecheck.engine.options import Settings
from forecheck.engine.vision.prompt_images import PromptImages, cache_keys, without_images
from forecheck.models.checkpoint import Checkpoint
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import MatchRule, RejectionRule, Rule, ThresholdRule
from forecheck.text.chat.images import ImageSpan
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.encoding import encode_in_pieces
from forecheck.text.prompts import Prompt, is_conversation
from forecheck.text.stops import StopScanner
from forecheck.text.structured.constraint import GrammarConstraint
from forecheck.text.structured.markup import AnswerFormat
from forecheck.text.structured.parser import AnswerParser

if TYPE_CHECKING:
    from forecheck.images.picture import Picture


class PreparedPrompt(NamedTuple):
    """A tokenised prompt and its compiled grammar, which the `n` requests for that prompt share."""

    tokens: list[int]
    answer_format: AnswerFormat
    constraint: GrammarConstraint | None  # each request takes a copy
    draft_prompt: list[int]  # the prompt in the tokens of a draft model with another tokenizer
    truncated_messages: int
    images: Sequence[ImageSpan]


class RequestBuilder:
    """Builds one call's requests, doing their shared work once. It touches no backend, so any thread may use it."""

    def __init__(self, models: Models, processor: TextProcessor, settings: Settings) -> None:
        self._models, self._text_processor, self._settings = models, processor, settings
        self._end_tokens = _end_tokens(models.checkpoint, settings)
        self._uses_draft = settings.chain_length != 0 and settings.drafter is None
        self._constraints: dict[AnswerFormat, GrammarConstraint | None] = {}
        self._pictures: dict[bytes, Picture] = {}  # by digest
        self._predicted = array("i")
        with fork_guard.busy():
            self._closing_tokens, self._draft_closing_tokens = (
                processor.closing_tokens if settings.cache_salt else ((), ())
            )

    def prepare(self, prompts: Iterable[Prompt]) -> list[PreparedPrompt]:
        """Does everything that is slow or that may refuse a prompt: templates, tokenisation and grammars."""
        if isinstance(prompts, list | tuple):  # An iterator may yield the same object again, modified.
            distinct = {id(prompt): prompt for prompt in prompts}
            by_id = {key: self._prepare(prompt) for key, prompt in distinct.items()}
            prepared = [by_id[id(prompt)] for prompt in prompts]
        else:
            prepared = list(map(self._prepare, prompts))
        if self._settings.prediction and self._settings.chain_length != 0 and not self._predicted:
            self._encode_prediction()
        return prepared

    def build(self, prepared: PreparedPrompt, choice: int = 0) -> Request:
        """Builds request number `choice` for a prompt. Choices' seeds are 2^64 apart, so no two calls share one."""
        models, settings = self._models, self._settings
        tokens, constraint = prepared.tokens.copy(), prepared.constraint and prepared.constraint.copy()
        penalties = Penalties(settings.sampling, tokens, models.info.vocab_size)
        rule = _rule(settings, secrets.randbits(64) if settings.seed is None else settings.seed + (choice << 64))
        sampler = models.sampler(penalties, rule, settings.logprobs, constraint)
        room = models.info.context - len(tokens)
        answer = self._answer(tokens, prepared.answer_format, limit=min(room, settings.max_tokens or room))
        model: Proposer | None = None
        keys, images = tokens, None
        if spans := prepared.images:
            assert models.image_encoder
            keys, both_ways = cache_keys(tokens, spans), models.checkpoint.architecture.sees_whole_images
            images = PromptImages(spans, models.image_encoder, settings.cache_salt, both_ways)
        boundaries = self._boundaries(keys, self._closing_tokens)
        draft, head, cache = models.draft, models.head, models.target.kv_cache.new_sequence(boundaries)
        # Neither the first token nor the last is ever drafted.
        uses_draft = self._uses_draft and answer.limit > 2
        if head and uses_draft:
            proposer_class = BlockProposer if head.head.block_inputs else HeadProposer
            model = proposer_class(len(tokens) + answer.limit, head, cache, sampler)
        elif draft and uses_draft and not (draft.runner.loading and draft.runner.loading.has_failed):
            if draft.translator:
                prompt = prepared.draft_prompt.copy()
                draft_boundaries = self._boundaries(prompt, self._draft_closing_tokens)
            else:
                prompt = without_images(tokens, spans)
                draft_boundaries = self._boundaries(prompt, self._closing_tokens) if images else boundaries
            draft_class = TranslatedProposer if draft.translator else DraftModelProposer
            draft_cache = draft.runner.kv_cache.new_sequence(draft_boundaries)
            model = draft_class(prompt, len(tokens) + answer.limit, draft, sampler, draft_cache)
        proposers = self._proposers(len(tokens), model)
        tree_constraint = TreeConstraint(constraint, self._end_tokens)
        stats = models.client_stats.for_salt(settings.cache_salt)
        planner = Planner(proposers, tree_constraint, settings.chain_length, models.target.supports_trees, stats)
        metrics = RequestMetrics(len(tokens), isinstance(rule, ThresholdRule), prepared.truncated_messages)
        return Request(
            tokens,
            keys,
            images,
            cache,
            planner,
            penalties,
            constraint,
            sampler,
            answer,
            metrics,
            settings.prompt_logprobs,
        )

    def _answer(self, prompt: list[int], answer_format: AnswerFormat, limit: int) -> Answer:
        settings, processor, budget = self._settings, self._text_processor, self._settings.thinking_budget
        tags = processor.spelled_tags(settings.structure, answer_format)
        silent = {i: tag for i, tag in processor.bytes.specials.items() if i not in tags} if settings.stops else {}
        return Answer(
            Detokenizer(self._models.checkpoint.tokenizer, prompt, tags),
            AnswerParser(settings.structure, answer_format),
            StopScanner(settings.stops, silent),
            self._end_tokens,
            limit,
            settings.structure,
            None if budget is None else ThinkingBudget(budget, processor.thought_closing(answer_format)),
        )

    @fork_guard.busy()
    def _prepare(self, prompt: Prompt) -> PreparedPrompt:
        structure, encoder, context = self._settings.structure, self._text_processor.encoder, self._models.info.context
        if self._settings.truncate and is_conversation(prompt):
            kept, encoded = encoder.prepare_truncated(prompt, structure, context, self._settings.max_tokens)
            prompt, left_out = kept, len(prompt) - len(kept)
        else:
            encoded, left_out = encoder.prepare(prompt, structure, context), 0
        tokens, answer_format, images = encoded
        answer_format = self._text_processor.answer_format(answer_format)
        if answer_format not in self._constraints:
            self._constraints[answer_format] = self._text_processor.constraint(
                structure, answer_format, self._end_tokens
            )
        images = self._prepare_images(images) if images else ()
        prompts = self._text_processor.draft_prompts
        draft_prompt = prompts.encode(prompt, structure, tokens) if prompts and self._uses_draft else []
        return PreparedPrompt(tokens, answer_format, self._constraints[answer_format], draft_prompt, left_out, images)

    def _prepare_images(self, spans: Sequence[ImageSpan]) -> list[ImageSpan]:
        """Each prompt has read its own copy of a picture. A batch of questions about one picture keeps only one."""
        assert self._models.image_encoder
        self._models.image_encoder.prepare(spans, self._settings.cache_salt)
        return [span._replace(picture=self._pictures.setdefault(span.picture.digest, span.picture)) for span in spans]

    @fork_guard.busy()
    def _encode_prediction(self) -> None:
        vocab_size = self._models.info.vocab_size
        for ids in encode_in_pieces(self._models.checkpoint.tokenizer, self._settings.prediction):
            self._predicted.extend(token for token in ids if token < vocab_size)

    def _boundaries(self, prompt: list[int], closing_tokens: Container[int]) -> ReuseBoundaries | None:
        salt = self._settings.cache_salt
        return ReuseBoundaries(salt, prompt, closing_tokens, ends={len(prompt)}) if salt else None

    def _proposers(self, prompt_length: int, model: Proposer | None) -> list[Proposer]:
        models, length, drafter = self._models, self._settings.chain_length, self._settings.drafter
        if length == 0:
            return []
        proposers: list[Proposer] = [PredictionProposer(prompt_length, self._predicted)] if self._predicted else []
        if drafter is not None:
            return [*proposers, UserProposer(drafter, models.info.vocab_size)]
        if length is not None:
            return [*proposers, model or LookupProposer()]
        # The lossy rule could accept another client's text into this answer.
        if models.answer_index and self._settings.threshold is None:
            proposers.append(SharedLookupProposer(models.answer_index, self._settings.cache_salt))
        return [*proposers, LookupProposer(), *filter(None, [model])]


def _end_tokens(checkpoint: Checkpoint, settings: Settings) -> set[int]:
    """The ids that end an answer. A special token has no text, so a stop string that spells one is matched by id."""
    added = checkpoint.tokenizer.get_added_tokens_decoder() if settings.stops else {}
    spelled = {i for i, token in added.items() if token.special and token.content in settings.stops}
    return spelled if settings.ignore_eos else spelled | checkpoint.end_tokens


def _rule(settings: Settings, seed: int) -> Rule:
    if settings.threshold is not None:
        return ThresholdRule(settings.sampling, seed, settings.threshold)
    # At temperature 0 the two exact rules are the same.
    if settings.accept == "rejection" and settings.sampling.temperature > 0:
        return RejectionRule(settings.sampling, seed)
    return MatchRule(settings.sampling, seed)
