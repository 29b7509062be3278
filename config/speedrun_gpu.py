# nanoGPT's train_shakespeare_char job, whose best validation loss is 1.4697: the same text, split,
# context and model size, in a fifth of its steps.
dataset = "shakespeare_char"
n_layer = 6
n_head = 6
n_kv_head = 2
n_embd = 384
qk_norm = True
block_size = 256
dropout = 0.2

batch_size = 64
max_iters = 1000
eval_interval = 100
eval_iters = 0
learning_rate = 4e-3
muon_momentum = 0.9
weight_decay = 1.0
