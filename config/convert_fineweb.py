# SmolLM2-1.7B with a quarter of its KV cache: the fit, and then distillation on FineWeb-Edu. Only
# the shards that distill_tokens needs are downloaded. For any number of 80 GB GPUs:
#   torchrun --standalone --nproc_per_node=8 --shutdown-timeout=600 \
#       train.py config/convert_fineweb.py
# For another model, set --init_from and --n_kv_head. The batch and the learning rates follow from
# the model and distill_tokens. docs/deploying.md has the time and the memory.
init_from = "HuggingFaceTB/SmolLM2-1.7B"
n_kv_head = 8
dataset = "fineweb_edu"
distill_tokens = 1_000_000_000
block_size = 2048
