"""Loss, KL divergence and recall of a model, compared with its source."""
