"""A run's dataset. Rank 0 tokenizes it, and the other ranks read the result."""

from dataclasses import dataclass

from nanogqa.corpus.batches import Split
from nanogqa.corpus.legacy import find_legacy_corpus
from nanogqa.corpus.loading import open_split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.corpus.token_files import Corpus
from nanogqa.tokenizer import Spec
from nanogqa.training.config import RunConfig, count_planned_tokens
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.init_from import RunInit
from nanogqa.utils.console import log_message


@dataclass
class Dataset:
    corpus: Corpus
    train: Split
    val: Split


def find_corpus(cfg: RunConfig, init: RunInit) -> Corpus:
    """A resumed run gets exactly the tokens that its checkpoint's fingerprint identifies."""

    def prepare_tokens(tokenizer: str | Spec) -> Corpus:
        token_count = count_planned_tokens(cfg)
        return prepare_corpus(cfg.dataset, tokenizer, cfg.text_key, token_count, cfg.block_size)

    if not init.source:
        return prepare_tokens(cfg.tokenizer)
    spec = init.source.tokenizer.spec
    fingerprint = init.train_state and init.train_state.data
    if cfg.eval_only or not fingerprint:
        return prepare_tokens(spec)
    failure: Exception = ValueError(
        f"{cfg.dataset} is not the data that this run was training on. Restore it, or start a "
        f"new run from these weights: --init_from={cfg.out_dir}"
    )
    try:
        corpus = prepare_tokens(spec)
        if corpus.fingerprint == fingerprint:
            return corpus
    except (ValueError, OSError) as error:
        failure = error
    legacy_corpus = find_legacy_corpus(cfg.dataset, spec, cfg.text_key, fingerprint)
    if legacy_corpus is None:
        raise failure
    log_message(
        f"This run continues on {cfg.dataset} as the release that began the run read it. "
        "A new run would read it differently."
    )
    return legacy_corpus


def load_dataset(cfg: RunConfig, init: RunInit, distributed: DistributedContext) -> Dataset:
    corpus = distributed.run_on_rank_zero(lambda: find_corpus(cfg, init))
    if not all(shard.directory.exists() for shard in corpus.list_shards()):
        corpus = find_corpus(cfg, init)  # this node does not share rank 0's file system
    train_split = open_split(corpus, "train", cfg.block_size)
    val_split = open_split(corpus, "val", cfg.block_size)
    return Dataset(corpus, train_split, val_split)
