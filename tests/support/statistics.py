"""Exact distributions, from transformers' own processors, and tests of fit."""

from collections import Counter

from scipy import stats


def reference_distribution(logits, prompt, answer, sampling):
    """The next token's probabilities after the bias, penalties, temperature and filters."""
    import torch
    import transformers

    scores = torch.tensor(logits, dtype=torch.float64)[None]
    history = torch.tensor([[*prompt, *answer][-sampling.repetition_window :]], dtype=torch.long)
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(history, scores)
    for token, count in Counter(history[0].tolist() if sampling.penalties_share_window else answer).items():
        scores[0, token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    temperature = transformers.TemperatureLogitsWarper(float(sampling.temperature))
    filters = [
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    for warper in [*filters, temperature] if sampling.temperature_last else [temperature, *filters]:
        scores = warper(history, scores)
    return scores.softmax(-1)[0].numpy()


def joint_distribution(logits_after, prompt, length, sampling):
    """The probability of every answer of this length."""
    joint = {(): 1.0}
    for _ in range(length):
        joint = {
            (*answer, token): prefix_probability * probability
            for answer, prefix_probability in joint.items()
            for token, probability in enumerate(
                reference_distribution(logits_after([*prompt, *answer]), prompt, answer, sampling)
            )
            if probability > 1e-12
        }
    return joint


def fit(answers, joint):
    """The p-value of a chi-square test, with the rare answers pooled."""
    counts = Counter(answers)
    if not counts.keys() <= joint.keys():
        return 0.0
    cells = [[0, 0.0]]
    for answer in sorted(joint, key=joint.get):
        if cells[-1][1] >= 8:
            cells.append([0, 0.0])
        cells[-1][0] += counts[answer]
        cells[-1][1] += joint[answer] * len(answers)
    return stats.chisquare(*zip(*cells, strict=True)).pvalue
