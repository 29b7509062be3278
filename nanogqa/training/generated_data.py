"""The data of a distillation without a dataset. Rank 0 generates it, and all ranks read it."""

from nanogqa.conversion.generated_corpus import GeneratedSplit, compute_stream_id, generate_corpus
from nanogqa.corpus.token_files import Corpus
from nanogqa.training.config import RunConfig
from nanogqa.training.data import Dataset
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.init_from import RunInit
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message


def generate_dataset(cfg: RunConfig, init: RunInit, distributed: DistributedContext) -> Dataset:
    def extend_corpus() -> Corpus:
        assert init.teacher
        # A checkpoint holds the teacher in float32, which would give another id than the source.
        stream_id = init.train_state and init.train_state.data
        stream_id = stream_id or compute_stream_id(init.teacher, cfg.seed, cfg.block_size)
        sequence_count = cfg.max_iters * cfg.global_batch_size
        corpus = generate_corpus(
            init.teacher, stream_id, cfg.block_size, sequence_count, distributed.device
        )
        token_count = sequence_count * cfg.block_size
        log_message(f"Data: {token_count:,} tokens of the teacher's text, in {corpus.directory}")
        return corpus

    corpus = distributed.run_on_rank_zero(extend_corpus)
    hardware.return_freed_memory()
    if not corpus.directory.exists():
        raise ValueError(
            f"rank {distributed.rank} cannot read the generated text in {corpus.directory}. "
            "Set NANOGQA_CACHE to a directory that all nodes share, or give --dataset."
        )
    train_split = GeneratedSplit(corpus, "train", cfg.block_size)
    val_split = GeneratedSplit(corpus, "val", cfg.block_size)
    return Dataset(corpus, train_split, val_split)
