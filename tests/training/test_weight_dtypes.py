"""Jobs whose FSDP2 units hold, gather or reduce several dtypes."""

import copy
import logging

import pytest
import torch
import transformers as tf
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.messages import is_announced
from fsdp_compat.scenarios import dtype_jobs, jobs, reference, toys
from fsdp_compat.scenarios.training.batch_norm_precision import convolutions
from fsdp_compat.scenarios.training.declared_fp32 import exact_norms

OLD_AND_NEW = pytest.mark.stacks("latest", "v5.6", "v4.57")


def accumulates(switch, casts):
    rig.start()
    options = {"mp_policy": dtype_jobs.bf16_policy()} if casts else {}
    if switch == "set_requires_all_reduce":
        options["mesh"] = rig.mesh(2, 2)
    start, x = dtype_jobs.gated(torch.bfloat16), dtype_jobs.rows(2, rig.world(), 7)
    want, model = (
        copy.deepcopy(start).to(rig.device()),
        jobs.shard(2, copy.deepcopy(start), dtype_jobs.Gated, **options),
    )
    for net, batches in ((want, x), (model, x[:, rig.rank() : rig.rank() + 1])):
        for _ in range(2):
            for position, batch in enumerate(batches):
                if net is model:
                    getattr(model, switch)(position == 1)
                net(batch).square().mean().backward()
        assert torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0) > 1
        torch.optim.SGD(net.parameters(), lr=1.0, foreach=True).step()
    dtype_jobs.expect_each_update(model, want, start)


@pytest.mark.long
@OLD_AND_NEW
@pytest.mark.parametrize(
    ("switch", "casts", "ranks"),
    [
        ("set_requires_gradient_sync", False, 3),
        ("set_requires_gradient_sync", True, 2),
        ("set_requires_all_reduce", False, 4),
    ],
)
def test_gradients_of_two_dtypes_are_accumulated_and_clipped(on_ranks, switch, casts, ranks):
    on_ranks(accumulates, switch, casts, ranks=ranks)


def experts():
    shape = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    torch.manual_seed(0)
    return tf.Glm4MoeForCausalLM(tf.Glm4MoeConfig(vocab_size=toys.VOCAB, **shape, **heads, **routing))


def routers(fsdp, route, dtype):
    if route == "accelerate":
        jobs.launch(fsdp)
    rig.start()
    net, seen = tf.Glm4MoeForCausalLM.from_pretrained(jobs.on_disk(experts()), dtype=dtype).train(), []
    router = net.model.layers[0].mlp.gate
    exact, batch = router.weight.detach().clone(), toys.mine(toys.lm_batch(4))
    want = copy.deepcopy(net).to(rig.device())(**batch).loss.item()
    modes = torch.overrides._get_current_function_mode_stack
    router.register_forward_hook(lambda *_: seen.append((router.weight.detach().cpu().clone(), len(modes()))))
    if route == "accelerate":
        model = jobs.prepare(net, mixed_precision="bf16")[1]
    else:
        model = jobs.shard(2, net, **({"mp_policy": dtype_jobs.bf16_policy()} if route == "policy" else {}))
    for _ in range(2):
        (loss := model(**batch).loss).backward()
    assert loss.item() == pytest.approx(want, abs=0.02)
    assert seen[-1][0].equal(exact) and router.e_score_correction_bias.dtype is torch.float32
    assert seen[-1][1] == 0, "a model that casts for itself still gets help"


@pytest.mark.parametrize(
    ("fsdp", "route", "dtype"),
    [(2, "accelerate", "bfloat16"), (2, "policy", "float32"), (2, "plain", "bfloat16"), (1, "accelerate", "bfloat16")],
)
def test_a_router_computes_with_its_exact_weights(on_ranks, fsdp, route, dtype):
    on_ranks(routers, fsdp, route, dtype)


def whole_job(lora):
    jobs.launch(2, activation_checkpointing=True)
    net = toys.lora(exact_norms()) if lora else exact_norms()
    trainer = jobs.trainer(net, toys.lm_batch(4), bf16=True, max_steps=2, max_grad_norm=1.0)
    trainer.train()
    assert is_announced("declared-fp32") and trainer.evaluate()["eval_loss"] > 0
    ids = toys.tokens(1).to(rig.device())
    assert trainer.model.generate(input_ids=ids, max_new_tokens=2).shape[1] > ids.shape[1]
    backbone = net.get_base_model().model if lora else net.model
    assert backbone(ids).last_hidden_state.isfinite().all()


@pytest.mark.long
@OLD_AND_NEW
@pytest.mark.parametrize("lora", [False, True])
def test_what_flows_out_of_an_fp32_norm_is_accepted_everywhere(on_ranks, lora):
    on_ranks(whole_job, lora)


class Listener(nn.Module):
    _keep_in_fp32_modules_strict = ["ear"]

    def __init__(self):
        super().__init__()
        self.ear, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x, listens):
        return self.head(self.ear(x) if listens else x).sum()


def late_tower():
    model = jobs.shard(2, Listener(), mp_policy=dtype_jobs.bf16_policy())
    for listens in (False, False, True, True):
        model(dtype_jobs.rows(2, 4), listens).backward()
    assert model.ear.weight.grad.dtype is torch.float32


@OLD_AND_NEW
def test_an_fp32_tower_may_first_run_late(on_ranks):
    on_ranks(late_tower)


def own_cure():
    net = convolutions()
    net[1].running_mean, net[1].running_var = net[1].running_mean.bfloat16(), net[1].running_var.bfloat16()
    jobs.shard(2, net, mp_policy=dtype_jobs.bf16_policy())(dtype_jobs.rows(4, 4, 8)).sum().backward()


def test_a_norm_whose_statistics_the_user_has_cast_is_left_alone(on_ranks):
    on_ranks(own_cure)


def own_cure_in_each_pass():
    def cast_statistics(norm, args):
        norm.running_mean, norm.running_var = norm.running_mean.to(args[0]), norm.running_var.to(args[0])

    net = convolutions()
    net[1].register_forward_pre_hook(cast_statistics)
    model = jobs.shard(2, net, mp_policy=dtype_jobs.bf16_policy())
    for _ in range(2):
        model(dtype_jobs.rows(4, 4, 8)).sum().backward()
    assert net[1].running_mean.any()


def stops_tracking():
    net, seen = convolutions(), []
    net[1].track_running_stats = False
    net[1].register_forward_hook(lambda norm, *_: seen.append(norm.weight.dtype))
    jobs.shard(2, net, mp_policy=dtype_jobs.bf16_policy())(dtype_jobs.rows(4, 4, 8))
    assert seen == [torch.bfloat16], "an fp32 weight costs a second reduction"


@pytest.mark.parametrize("job", [own_cure_in_each_pass, stops_tracking])
def test_a_norm_that_runs_on_stock_still_does(on_ranks, job):
    on_ranks(job)


def fused_probe_on_rank_0():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    rig.start()
    if rig.rank() == 0:
        probe, scaler = nn.Linear(4, 1), ShardedGradScaler("cpu")
        optimizer = torch.optim.AdamW(probe.parameters(), fused=True)
        scaler.scale(probe(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.distributed.barrier()


def test_one_rank_may_scale_the_loss_of_an_unsharded_model(on_ranks):
    on_ranks(fused_probe_on_rank_0, collective_timeout=20)


def formats_an_inputs_mean():
    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    model, lines = jobs.prepare(nn.Linear(4, 1), mixed_precision="bf16")[1], []
    model.register_forward_pre_hook(lambda _, args: lines.append(f"{args[0].mean():.2f}"))
    model(torch.ones(2, 4))
    assert lines == ["1.00"]


def test_a_statistic_of_a_rounded_input_can_be_formatted(on_ranks):
    on_ranks(formats_an_inputs_mean)


def compiled_after_an_evaluation():
    jobs.launch(2)
    net, batch = exact_norms(), toys.mine(toys.lm_batch(2))
    model = jobs.prepare(net, mixed_precision="bf16")[1]
    with torch.no_grad():
        want = model.eval()(**batch).loss.item()
    net.model.layers[0].self_attn.compile(backend="eager", fullgraph=True)
    (loss := model.train()(**batch, use_cache=False).loss).backward()
    assert loss.item() == pytest.approx(want, abs=0.02)


def compiled_norm():
    net = convolutions()
    net[1].compile(backend="aot_eager", fullgraph=True)
    output = jobs.shard(2, net, mp_policy=dtype_jobs.bf16_policy())(dtype_jobs.rows(4, 4, 8))
    output.sum().backward()
    assert output.dtype is torch.bfloat16 and net[1].running_mean.any()


def compiled_llama():
    jobs.launch(2)
    net = exact_norms()
    net.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    jobs.prepare(net, mixed_precision="bf16")[1](**toys.mine(toys.lm_batch(2))).loss.backward()
    assert not is_announced("declared-fp32")


@pytest.mark.long
@pytest.mark.parametrize("job", [compiled_norm, compiled_llama, compiled_after_an_evaluation])
def test_a_compiled_model_runs(on_ranks, job):
    on_ranks(job)


def thaws(adapter):
    jobs.launch(2, cpu_ram_efficient_loading=not adapter)
    net, batch = toys.llama().bfloat16(), toys.mine(toys.lm_batch(4))
    net.model.layers[0].mlp.requires_grad_(False)
    net = toys.lora(net) if adapter else net
    model = jobs.prepare(net, mixed_precision="bf16")[1]
    dtypes = {(param.requires_grad, param.dtype) for param in model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    for _ in range(2):
        model(**batch).loss.backward()
        model.requires_grad_(True)
    assert all(param.grad.dtype == param.dtype for param in model.parameters())


@pytest.mark.long
@pytest.mark.parametrize(
    "adapter",
    [
        pytest.param(False, marks=pytest.mark.stacks("latest", "v5.6")),
        pytest.param(True, marks=pytest.mark.stacks("latest", "v4.57")),
    ],
)
def test_frozen_weights_stay_in_bf16_and_may_be_unfrozen(on_ranks, adapter):
    on_ranks(thaws, adapter)


def unfrozen_base(resumes):
    jobs.launch(2, state_dict_type="FULL_STATE_DICT")
    net, batch = toys.lora(toys.llama().bfloat16()), toys.mine(toys.lm_batch(4))
    accelerator, model, _ = jobs.prepare(net, mixed_precision="bf16")
    weights = [net.get_base_model().model.norm.weight, net.get_base_model().model.layers[0].input_layernorm.weight]
    optimizer = torch.optim.Adagrad(weights, lr=1e-4)  # it has state at once
    model(**batch).loss.backward()
    if resumes:
        accelerator.save_state(folder := str(rig.scratch() / "state"))
    for weight in weights:
        weight.requires_grad_(True)
    if resumes:
        accelerator.load_state(folder)
        assert {weight.dtype for weight in weights} == {torch.float32}
    with torch.no_grad():
        model(**batch)
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for weight in weights:
        assert 0 < (weight.full_tensor() - 1).abs().max() < 1e-3, "bf16 cannot hold such a step"
        assert optimizer.state[weight]["sum"].dtype is torch.float32


@pytest.mark.stacks("v4.57")
@pytest.mark.parametrize("resumes", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_base_weight_that_is_unfrozen_after_prepare_trains_in_fp32(on_ranks, resumes):
    on_ranks(unfrozen_base, resumes)


def stays_frozen():
    records, logger = [], logging.getLogger("fsdp_compat")
    logger.setLevel(logging.INFO)
    logger.addFilter(records.append)
    net = dtype_jobs.gated(torch.float32)
    net[0].requires_grad_(False)
    model = jobs.shard(2, net, dtype_jobs.Gated, mp_policy=dtype_jobs.bf16_policy())
    for is_frozen in (True, False):
        net[0].requires_grad_(not is_frozen)
        model(dtype_jobs.rows(2, 7)).sum().backward()
        assert any("unfrozen-units" in record.getMessage() for record in records) != is_frozen


@pytest.mark.long
@pytest.mark.stacks("v5.6")
def test_a_frozen_unit_is_left_alone_until_it_trains(on_ranks):
    on_ranks(stays_frozen)


def without_mixed_precision():
    jobs.launch(2)
    model = jobs.prepare(toys.llama().bfloat16())[1]
    assert {weight.dtype for weight in reference.weights(model).values()} == {torch.bfloat16}


@pytest.mark.stacks("v5.6")
def test_a_pure_bf16_job_gets_no_master_weights(on_ranks):
    on_ranks(without_mixed_precision)
