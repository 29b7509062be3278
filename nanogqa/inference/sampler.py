"""The check that a sampler is the stock one, and top-p sampling without sorting the vocabulary."""

from dataclasses import fields

import torch
from torch import Tensor

from nanogqa.model import Sampler

PROBE_DRAW_COUNT = 256
MAX_PROBE_VOCAB_SIZE = 1024


class HistogramSampler(Sampler):
    def apply_top_p(self, probs: Tensor) -> Tensor:
        """Probabilities sort as their 30 low bits do, so three histograms find the threshold."""
        distance = 2**30 - 1 - probs.view(torch.int32)  # below the threshold, which starts at 2.0
        for shift in (20, 10, 0):
            bins = (distance >> shift).clamp_(0, 1023)
            mass = probs.new_zeros(len(probs), 1024).scatter_add_(1, bins, probs).cumsum(1)
            full_bins = (mass[:, :-1] < max(self.top_p, 1e-30)).sum(1, keepdim=True)
            distance -= full_bins.int() << shift
        return probs.masked_fill(distance > 0, 0)


def is_stock_sampler(sampler: Sampler) -> bool:
    """Whether it is a Sampler that draws from the distribution of temperature, top-k and top-p.

    Evenly spaced random numbers must give each token its expected count, to within one.
    """
    if type(sampler) is not Sampler or len(fields(sampler)) != 3:
        return False
    vocab_size = min(2 * sampler.top_k + 64, MAX_PROBE_VOCAB_SIZE)
    logits = -torch.arange(1, vocab_size + 1, dtype=torch.float32, device="cpu").log()
    expected = torch.zeros_like(logits)
    kept = (logits / max(sampler.temperature, 1e-6))[: sampler.top_k or None].softmax(0)
    kept[kept.cumsum(0) - kept >= sampler.top_p] = 0
    expected[: len(kept)] = PROBE_DRAW_COUNT * kept / kept.sum()
    uniform = torch.linspace(0.001, 0.999, PROBE_DRAW_COUNT).to(logits)[:, None]
    tokens = sampler(logits.repeat(PROBE_DRAW_COUNT, 1), uniform)
    counts = tokens.flatten().bincount(minlength=vocab_size)
    return bool((counts - expected).abs().max() < 1.5) and not counts[expected == 0].any()


def select_sampler(sampler: Sampler, device: torch.device) -> Sampler:
    """A user's own sampler, or an edited one, is left as it is."""
    if device.type == "cpu" and getattr(sampler, "top_p", 1) < 1 and is_stock_sampler(sampler):
        return HistogramSampler(**vars(sampler))
    return sampler
