# A 17M-parameter character model, for a GPU. It sees its corpus 3.6 times, to limit overfitting.
dataset = "shakespeare"
n_layer = 6
n_head = 16
n_kv_head = 8
n_embd = 512
block_size = 512
dropout = 0.1

batch_size = 32
max_iters = 1000
eval_interval = 100
learning_rate = 4e-3
muon_momentum = 0.9
