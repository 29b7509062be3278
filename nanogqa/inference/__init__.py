"""Fast decoding: it computes what model.py computes, or declines with a notice."""
