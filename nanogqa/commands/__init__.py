"""The commands of `python -m nanogqa`, other than train and sample."""
