import copy
import math

import pytest
import torch
from conftest import create_random_model
from torch.testing import assert_close

from nanogqa.train import TrainConfig
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.optimizer import MuonAdamW, orthogonalize


def build_optimizer(model, **settings):
    return MuonAdamW(model, TrainConfig(**settings), torch.float32, DistributedContext())


def step_with_random_gradients(model, optimizer, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()


def test_adamw_matches_torch_adamw():
    model = create_random_model(arch="gpt2")
    expected_model = copy.deepcopy(model)
    groups = [
        {"params": [p for p in expected_model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in expected_model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    reference = torch.optim.AdamW(groups, 0.01, (0.8, 0.9))
    optimizer = build_optimizer(model, optimizer="adamw", learning_rate=0.01, beta1=0.8, beta2=0.9)
    for seed in range(3):
        step_with_random_gradients(model, optimizer, seed)
        step_with_random_gradients(expected_model, reference, seed)
    assert_close(model.state_dict(), expected_model.state_dict())


def test_untied_embedding_has_a_higher_lr_and_the_same_weight_decay():
    model = create_random_model(tie_embeddings=False)
    expected_model = copy.deepcopy(model)
    groups = [
        {"params": [expected_model.wte.weight], "lr": 0.04, "weight_decay": 0.025},
        {"params": [expected_model.lm_head.weight], "lr": 0.01, "weight_decay": 0.1},
    ]
    reference = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    optimizer = build_optimizer(model, learning_rate=0.01, embedding_lr_scale=4)
    for seed in range(3):
        step_with_random_gradients(model, optimizer, seed)
        step_with_random_gradients(expected_model, reference, seed)
    assert_close(model.wte.weight, expected_model.wte.weight)
    assert_close(model.lm_head.weight, expected_model.lm_head.weight)


@pytest.mark.parametrize("shape", [(16, 64), (96, 32)])
def test_newton_schulz_approximates_polar_factor(shape):
    x = torch.randn(3, *shape) * torch.tensor([1e-6, 1, 1e3])[:, None, None]
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(x) - u @ vh, 2).max() < 0.35
    assert not orthogonalize(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("n_kv_head", [1, 2, 6])
def test_muon_update_rms_is_equal_for_q_k_and_v(n_kv_head):
    model = create_random_model(n_kv_head=n_kv_head)
    weight = model.h[0].attn.c_attn.weight
    initial_weight = weight.clone()
    step_with_random_gradients(model, build_optimizer(model, muon_lr=1.0, weight_decay=0.0), 0)
    for update in (weight - initial_weight).split(model.config.qkv_sizes):
        assert 0.65 < update.square().mean().sqrt() * math.sqrt(48) < 1.2


def test_torch_state_dict_and_lr_scheduler_work_with_tensor_lr():
    expected_model = create_random_model(n_kv_head=2)
    reference = build_optimizer(expected_model)
    step_with_random_gradients(expected_model, reference, 0)
    model = copy.deepcopy(expected_model)
    optimizer = build_optimizer(model)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    for group, reference_group in zip(optimizer.param_groups, reference.param_groups, strict=True):
        group["lr"] = torch.tensor(group["lr"])
        reference_group["lr"] /= 2
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    step_with_random_gradients(model, optimizer, 1)
    step_with_random_gradients(expected_model, reference, 1)
    assert_close(model.state_dict(), expected_model.state_dict())
