# The loss of nanoGPT's CPU recipe (1.898) as soon as possible: the same text, split and context,
# with fewer parameters. benchmarks/speedrun.py times both.
dataset = "shakespeare_char"
n_layer = 2
n_head = 3
n_kv_head = 1
n_embd = 96
n_hidden = 192
block_size = 64

batch_size = 16
max_iters = 280
eval_interval = 280
learning_rate = 0.01
embedding_lr_scale = 1.0
muon_lr = 0.025
muon_momentum = 0.7
beta1 = 0.8
weight_decay = 0.0
