# GPT-2's shape, with 4 K/V heads under 12, on 2.5 billion tokens of FineWeb-Edu. Public runs with
# Muon, QK-norm and an untied head reach GPT-2's loss in 1.7 to 2.4 billion. For 1 to 8 GPUs:
#   torchrun --standalone --nproc_per_node=8 --shutdown-timeout=600 train.py config/gqa_124m.py
dataset = "fineweb_edu"
tokenizer = "gpt2"
n_layer = 12
n_head = 12
n_kv_head = 4
n_embd = 768
n_hidden = 2432  # wider by the parameters that the smaller K and V projections save
qk_norm = True
block_size = 1024

# 480 sequences per step, which 1, 2, 3, 4, 5, 6 or 8 GPUs can divide. On GPUs under 40 GB, halve
# batch_size and double gradient_accumulation_steps.
batch_size = 30
gradient_accumulation_steps = 16
max_iters = 5000
learning_rate = 2e-3
muon_lr = 0.02
muon_momentum = 0.95
