"""The sampler for logits on a GPU. It samples every row there, and one transfer brings back a few numbers for each."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forecheck.backends.protocol import Logits, PassLogits
from forecheck.backends.torch.devices import inference_mode, upload
from forecheck.sampling.device import rules
from forecheck.sampling.device.filters import penalised
from forecheck.sampling.logprobs import TokenLogprob
from forecheck.sampling.rules import Draw, Proposal
from forecheck.sampling.sampler import NUM_TOP_CHOICES, Sampler, SamplerOutput, SamplingInput


class DeviceSampler(Sampler):
    @inference_mode()
    def verify(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Callable[[int], SamplerOutput | None]:
        logits = torch.as_tensor(logits)
        scores, is_finite = self._scores(logits, row_inputs)
        ids = rules.choose(self.rule, scores, row_inputs)  # [rows, the token and then the likeliest]
        if self.num_logprobs:
            ids = torch.cat([ids, logits.topk(self.num_logprobs).indices], 1)
        logprobs = ids if self.num_logprobs is None else logits.log_softmax(1).gather(1, ids)
        rows = _fetch(is_finite, ids, logprobs)
        return lambda row: self._output(*found) if (found := rows[row]) else None

    @inference_mode()
    def propose(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Iterable[Proposal | None]:
        logits, size = torch.as_tensor(logits), self.penalties.vocab_size
        if logits.shape[1] != size:
            logits = torch.nn.functional.pad(logits, (0, size - logits.shape[1]), value=-math.inf)
        scores, is_finite = self._scores(logits, row_inputs)
        confidences, drawn = rules.propose(self.rule, scores, row_inputs)
        choices = confidences.topk(min(NUM_TOP_CHOICES, size)).indices if drawn is None else drawn
        ids = torch.cat([choices, rules.draft_token_ids(row_inputs, logits.device).clamp(min=0)], 1)
        rows = _fetch(is_finite, ids, confidences.gather(1, ids))
        return [
            _proposal(*found, None if drawn is None else confidences[row]) if found else None
            for row, found in enumerate(rows)
        ]

    @inference_mode()
    def fetch(self, logits: PassLogits) -> Logits:
        return torch.as_tensor(logits).cpu().numpy()

    def _scores(self, logits: Tensor, row_inputs: Sequence[SamplingInput]) -> tuple[Tensor, Tensor]:
        """The masked and penalised scores, and whether each row is finite [rows, 1]. A non-finite row becomes zeros."""
        paths = [row_input.path for row_input in row_inputs]
        if self.grammar:
            allowed = upload(np.stack([self.grammar.token_mask(path) for path in paths]), logits.device)
            logits = torch.where(allowed, logits, -math.inf)
        scores = penalised(logits, self.penalties, paths)
        is_finite = scores.amax(1, keepdim=True).isfinite()
        return scores.masked_fill(~is_finite, 0), is_finite

    def _output(self, ids: NDArray[np.intp], logprobs: NDArray[np.float64]) -> SamplerOutput:
        (token, logprob), *top = zip(ids.tolist(), logprobs.tolist(), strict=True)
        top.sort(key=lambda entry: (-entry[1], entry[0]))
        return SamplerOutput(token, None if self.num_logprobs is None else TokenLogprob(token, logprob, top))


def _fetch(is_finite: Tensor, ids: Tensor, values: Tensor) -> list[tuple[NDArray[np.intp], NDArray[np.float64]] | None]:
    """Copies each finite row's ids and values to the CPU in one transfer. Float32 holds ids up to 2^24 exactly."""
    table = torch.cat([is_finite.float(), ids.float(), values.float()], 1).cpu().numpy().astype(np.float64)
    end = 1 + ids.shape[1]
    return [(row[1:end].astype(np.intp), row[end:]) if row[0] else None for row in table]


def _proposal(ids: NDArray[np.intp], confidences: NDArray[np.float64], drawn_from: Tensor | None) -> Proposal:
    """Builds one row's proposal. If a token was drawn, it is the first of `ids`."""
    draw = None if drawn_from is None else Draw(int(ids[0]), drawn_from)
    possible, indexes = np.unique(ids[confidences > 0], return_index=True)
    return Proposal(possible, confidences[confidences > 0][indexes], draw)
