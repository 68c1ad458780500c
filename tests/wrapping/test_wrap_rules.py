"""The wrap rules, the block finder and the reading of fsdp_config, on one process."""

import ast
import functools
import random
import runpy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fsdp_compat import FsdpCompatWarning
from fsdp_compat.features.wrapping.blocks import block_classes
from fsdp_compat.features.wrapping.config_keys import Reading
from fsdp_compat.features.wrapping.plan import WrapPlan
from fsdp_compat.features.wrapping.syntax import statements
from fsdp_compat.features.wrapping.uniform_units import MixedUnitError, uniform_units
from fsdp_compat.scenarios import toys

pytestmark = pytest.mark.quick


def project(layer, x):
    return F.linear(x, layer.weight)


def without_wraps(function):
    def inner(*args, **kwargs):
        return function(*args, **kwargs)

    return inner


def as_kernel(function):
    class Kernel(nn.Module):
        def forward(self, *args, **kwargs):
            return function(*args, **kwargs)

    return Kernel()


KERNEL, PARTIAL = as_kernel(project), functools.partial(project)


class Parent(nn.Module):
    """Each `by_` method is one way for `forward` to reach the weight of `read`."""

    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(4, 4), nn.Linear(4, 4)

    @property
    def matrix(self):
        return self.read.weight

    def getter(self):
        return self.read

    def by_attribute(self, x):
        return self.called(x).to(self.called.weight.dtype) @ self.read.weight

    def by_local_name(self, x):
        layer = self.read if x.ndim else None
        return self.called(x) @ layer.weight

    def by_property(self, x):
        return self.called(x) @ self.matrix

    def by_getter(self, x):
        return self.called(x) @ self.getter().weight

    def by_helper(self, x):
        return project(layer=self.read, x=self.called(x))

    def by_kernel_module(self, x):
        return KERNEL(self.read, self.called(x))

    def by_partial(self, x):
        return PARTIAL(self.read, self.called(x))

    def by_getattr(self, x):
        return self.called(x) @ getattr(self.read, "weight", None)

    def by_path(self, x):
        return self.called(x) @ self.get_parameter("read.weight")

    def by_parameters(self, x):
        return F.linear(self.called(x), *self.read.parameters())

    def by_first_parameter(self, x):
        return self.called(x) @ next(self.read.parameters())

    def by_table(self, x):
        return self.called(x) @ self.read._parameters["weight"]

    def by_loop(self, x):
        return self.called(x) @ torch.cat([layer.weight for layer in (self.read,)])

    def by_closure(self, x):
        def inner(y):
            return y @ self.read.weight

        return inner(self.called(x))

    def by_closure_argument(self, x):
        def inner(layer, y):
            return y @ layer.weight

        return inner(self.read, self.called(x))

    def by_lambda(self, x):
        return (lambda layer: self.called(x) @ layer.weight)(self.read)

    @staticmethod
    def static(layer, x):
        return x @ layer.weight

    def by_static_method(self, x):
        return self.static(self.read, self.called(x))

    def by_local_import(self, x):
        from tests.wrapping.test_wrap_rules import project as imported

        return imported(self.read, self.called(x))

    @without_wraps
    def by_decorated(self, x):
        return self.called(x) @ self.read.weight


NO_SOURCE = {}
exec("def forward(self, x): return self.called(x) @ self.read.weight", NO_SOURCE)
FORWARDS = {name: method for name, method in vars(Parent).items() if name.startswith("by_")}
FORWARDS |= {"no_source": NO_SOURCE["forward"], "lambda": lambda self, x: self.called(x) @ self.read.weight}


@pytest.mark.stacks("latest", "oldest")
@pytest.mark.parametrize("way", FORWARDS)
def test_a_weight_that_the_parent_reads_stays_with_it(way):
    parent = type("Reader", (Parent,), {"forward": FORWARDS[way]})()
    parent(torch.ones(4))
    plan = WrapPlan(nn.Sequential(parent), wrappers=True)
    assert plan.offer(parent.called)
    assert not plan.offer(parent.read)
    assert plan.offer(parent)
    assert "0.read.weight" in [plan.name(weight) for weight in plan.units[parent]]


def test_asking_a_tower_for_its_dtype_leaves_its_blocks_free():
    class Tower(nn.Sequential):
        def first_dtype(self):
            return [parameter.dtype for parameter in self.parameters()][0]  # noqa: RUF015

    class Net(nn.Module):
        def forward(self, x):
            return self.tower(x.to(self.tower.first_dtype()))

    model = Net()
    model.tower = Tower(nn.ModuleList([nn.Linear(4, 4)]))
    assert WrapPlan(model, wrappers=True).offer(model.tower[0][0])


class Summing(nn.Sequential):
    def forward(self, x):
        return sum(weight.square().sum() for weight in self[0].parameters())


def test_a_block_that_cannot_be_a_unit_draws_a_warning():
    model = Summing(nn.Sequential(nn.Linear(4, 4)))
    plan = WrapPlan(model, wrappers=True)
    assert not plan.offer(model[0])
    with pytest.warns(FsdpCompatWarning, match="no unit"):
        plan.report("safe-fsdp1-units")


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_is_a_unit_unless_dora_reads_it(dora):
    model = toys.lora(toys.llama(), use_dora=dora)
    adapter = model.get_base_model().model.layers[0].self_attn.q_proj.lora_A["default"]
    assert WrapPlan(model, wrappers=True).offer(adapter) is not dora


def test_a_returned_bias_stays_with_the_caller():
    class LateBias(nn.Linear):
        def forward(self, x):
            bias = self.bias if self.training else None
            return F.linear(x, self.weight), bias

    model = nn.Sequential(LateBias(4, 4))
    plan = WrapPlan(model, wrappers=False)
    assert plan.offer(model[0])
    assert [plan.name(weight) for weight in plan.units[model[0]]] == ["0.weight"]


@pytest.mark.parametrize("seed", range(20))
def test_each_weight_of_a_random_model_is_in_one_unit_around_all_its_holders(seed):
    chance, leaves = random.Random(seed), []

    def grow(depth):
        if depth and chance.random() < 0.8:
            return chance.choice([nn.Sequential, lambda *parts: nn.ModuleList(parts)])(
                *(grow(depth - 1) for _ in "abc")
            )
        leaves.append(chance.choice(leaves) if leaves and chance.random() < 0.1 else nn.Linear(2, 2))
        if chance.random() < 0.2:
            leaves[-1].weight = chance.choice(leaves).weight
        return leaves[-1]

    model = nn.Sequential(grow(3), grow(3))
    plan = WrapPlan(model, wrappers=False)
    for module in plan.tree.bottom_up[:-1]:
        if chance.random() < 0.7:
            list(plan.offer_or_parts(module))
    plan.take(model, plan.split(model)[0])

    assert not any(isinstance(unit, nn.ModuleList) for unit in plan.units)
    owners = [(weight.tensor, unit) for unit, weights in plan.units.items() for weight in weights]
    for path, parameter in model.named_parameters(remove_duplicate=False):
        (owner,) = [unit for tensor, unit in owners if tensor is parameter]
        steps = path.split(".")[:-1]
        assert owner in [model.get_submodule(".".join(steps[:end])) for end in range(len(steps) + 1)]


def test_two_dtypes_that_only_the_root_can_hold_are_refused():
    model = nn.Linear(2, 2)
    model.bias.data = model.bias.data.double()
    plan = WrapPlan(model, wrappers=True)
    plan.take(model, plan.split(model)[0])
    with pytest.raises(MixedUnitError, match=r"weight \(torch.float32\) and bias \(torch.float64\).*one dtype"):
        uniform_units(plan, lambda weight: weight.dtype)


def holding(name, **children):
    module = type(name, (nn.Module,), {"forward": lambda self, x: x})()
    for key, child in children.items():
        setattr(module, key, child)
    return module


def repeated(count, name, **children):
    cls = type(holding(name))
    members = nn.ModuleList(cls() for _ in range(count))
    for member in members:
        for key, make in children.items():
            setattr(member, key, make())
    return members


def test_blocks_are_found_inside_stages_and_outside_experts():
    experts = repeated(4, "Expert", up=lambda: nn.Linear(4, 64))
    blocks = repeated(2, "Block", router=lambda: nn.Linear(4, 4), experts=lambda: experts)
    stages = repeated(2, "Stage", blocks=lambda: blocks)
    assert [cls.__name__ for cls in block_classes(holding("Net", stages=stages))] == ["Block"]


def test_a_declared_list_gains_only_large_blocks():
    sizes = {"Named": 64, "Tower": 64, "Gate": 1}
    parts = {name: repeated(2, name, up=functools.partial(nn.Linear, size, size)) for name, size in sizes.items()}
    model = holding("Net", **parts, _no_split_modules=["Named", "Absent"])
    assert [cls.__name__ for cls in block_classes(model)] == ["Named", "Tower"]


@pytest.mark.parametrize(
    ("config", "words", "version", "settings"),
    [
        ({"min_num_params": 1e3}, [], 2, {"min_num_params": 1000, "auto_wrap_policy": "SIZE_BASED_WRAP"}),
        ({"fsdp_offload_params": "False", "min_num_params": 0, "xla": False}, [], 1, {"cpu_offload": False}),
        ({"reshard_after_forward": False}, ["hybrid_shard"], 1, {"sharding_strategy": "HYBRID_SHARD_ZERO2"}),
        ({"reshard_after_forward": "no_shard"}, [], 1, {"sharding_strategy": "NO_SHARD"}),
        ({"sharding_strategy": 2}, ["full_shard"], 2, {"reshard_after_forward": False}),
        ({}, ["full_shard", "auto_wrap"], 2, {"reshard_after_forward": True}),
    ],
)
def test_config_keys_become_settings(config, words, version, settings):
    reading = Reading(config, words, version)
    assert (reading.settings, reading.advice) == (settings, {})


@pytest.mark.parametrize(
    ("config", "key", "advice"),
    [
        ({"mixed_precision": "bf16"}, "mixed_precision", "bf16=True"),
        ({"state_dict": "FULL_STATE_DICT"}, "state_dict", 'write "state_dict_type"'),
        ({"state_dict_type": "whole"}, "state_dict_type", "one of FULL_STATE_DICT"),
        ({"cpu_offload": "maybe"}, "cpu_offload", "true or false"),
        ({"forward_prefetch": True}, "forward_prefetch", '"version": 1'),
        ({"sharding_strategy": "HYBRID_SHARD"}, "sharding_strategy", "FSDP1 only"),
        ({"min_num_params": 5, "transformer_layer_cls_to_wrap": ["A"]}, "min_num_params", "SIZE_BASED_WRAP"),
        ({"min_num_params": 5, "auto_wrap_policy": "no_wrap"}, "min_num_params", "the policy is NO_WRAP"),
    ],
)
def test_a_key_with_no_effect_gets_advice(config, key, advice):
    reading = Reading(config, [], 2)
    assert list(reading.advice) == [key]
    assert advice in reading.advice[key]
    assert key not in reading.settings


def test_a_file_that_is_edited_after_its_import_is_read_from_bytecode(tmp_path):
    file = tmp_path / "model.py"
    file.write_text("def forward(self, x):\n    return x @ self.read.weight\n")
    code = runpy.run_path(str(file))["forward"].__code__
    file.write_text("def forward(self, x):\n    return x @ (self.read.weight\n")
    assert "self.read.weight" in map(ast.unparse, statements(code, str(file)))


@pytest.mark.stacks("v4.57")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_scripted_module_is_no_obstacle():
    class Layer(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 4), torch.jit.trace(nn.Linear(4, 4), torch.ones(4)))

    model = nn.Sequential(Layer(), Layer(), torch.jit.trace(nn.Tanh(), torch.ones(4)))
    assert block_classes(model) == [Layer]
    plan = WrapPlan(model, wrappers=True)
    assert plan.offer(model[0]) and len(plan.units[model[0]]) == 4
