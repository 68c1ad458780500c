"""How a model's `forward` methods use its modules, read from their code without running it.

FSDP gathers a unit's weights when the unit is called, so what matters is every other way to reach them. The reader
follows attributes, loops, local names, methods, properties and helper functions, and takes every branch. It reads each
class once, for all of its instances together.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fsdp_compat.features.wrapping import syntax
from fsdp_compat.fsdp.units import bare
from fsdp_compat.fsdp.weights.module_tree import ModuleTree, WholeWeight, forward_of

_MAX_DEPTH = 16
_PLACE = {"device", "is_cuda", "is_cpu", "get_device"}
_SAME_WHEN_SHARDED = _PLACE | {"dtype", "requires_grad", "is_meta", "is_floating_point", "is_complex", "element_size"}
_SAME_IN_A_SLICE = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}
_SAME_IN_A_DTENSOR = {"shape", "size", "numel", "ndim", "dim"}
_LISTINGS = {"parameters": False, "named_parameters": True, "state_dict": False}  # does each item begin with a name?
_ITERATING = {"enumerate", "zip", "reversed", "list", "tuple", "iter", "sorted", "islice", "chain", "zip_longest"}
_OPAQUE = (nn.Module, functools.partial, BuiltinFunctionType, MethodType)
_LOOKING = {"hasattr", "len", "callable", "id", "print", "str", "repr", "range"}


@dataclass
class Uses:
    """In each pair, the first module is the one whose `forward` is running."""

    reads: set[tuple[nn.Module, WholeWeight]] = field(default_factory=set)
    sure_reads: set[tuple[nn.Module, WholeWeight]] = field(
        default_factory=set
    )  # in every training pass, and computed with
    sure_calls: set[tuple[nn.Module, nn.Module]] = field(default_factory=set)  # in every training pass
    read_now: set[WholeWeight] = field(default_factory=set)  # by another than its holder, outside dormant branches
    looks: set[tuple[nn.Module, WholeWeight]] = field(default_factory=set)  # at its dtype, say
    calls: set[tuple[nn.Module, nn.Module]] = field(default_factory=set)
    listed: set[WholeWeight] = field(
        default_factory=set
    )  # it may be computed with through `parameters()`, in any branch
    listed_now: set[tuple[nn.Module, WholeWeight]] = field(default_factory=set)  # of those, outside dormant branches
    handled: set[nn.Module] = field(default_factory=set)  # its class is tested or an attribute is set on it


def find_uses(tree: ModuleTree, *, forward_is_call: bool = False, offloaded: bool = False) -> Uses:
    """`forward_is_call` says that `child.forward(x)` gathers the child, as it does through FSDP1's wrapper."""
    reader = _Reader(tree, forward_is_call)
    if offloaded:  # a shard is then on another device than the weight
        reader.looks = reader.looks - _PLACE - _SAME_IN_A_SLICE
    instances, plain_once = defaultdict(set), functools.cache(syntax.plain_function)
    for module in tree.bottom_up:
        if module._modules or not type(module).__module__.startswith("torch."):
            instances[plain_once(forward_of(module))].add(_Ref(module, module))
            if "forward" in vars(module):
                instances[syntax.plain_function(module.forward)].add(_Ref(module, module))
    for function, refs in instances.items():
        reader.follow(function, [frozenset(refs)], {}, depth=0)
    return reader.uses


class _Ref(NamedTuple):
    runner: nn.Module
    module: nn.Module
    boxed: bool = False  # it stands for a Python collection that holds the module
    listing: str | None = None  # it stands for the module's parameters, as this method gives them


_Value = frozenset[_Ref]
_NOTHING: _Value = frozenset()


def _union(values: Iterable[_Value]) -> _Value:
    some = [value for value in values if value]
    return some[0] if len(some) == 1 else _NOTHING.union(*some)


def _is_label(argument: ast.expr) -> bool:
    """A class's name that is handed on, as to a profiler, picks no branch."""
    match argument:
        case ast.Attribute(attr="__name__"):
            return True
        case ast.JoinedStr(values=parts):
            return any(_is_label(part.value) for part in parts if isinstance(part, ast.FormattedValue))
    return False


def _box(value: _Value, boxed: bool = True) -> _Value:
    return frozenset(ref._replace(boxed=boxed) for ref in value)


class _Reader:
    def __init__(self, tree: ModuleTree, forward_is_call: bool) -> None:
        self.tree = tree
        self.call_names = {"__call__", "forward"} if forward_is_call else {"__call__"}
        self.looks = _SAME_WHEN_SHARDED | (_SAME_IN_A_SLICE if forward_is_call else _SAME_IN_A_DTENSOR)
        self.uses = Uses()
        self.is_dormant = False  # in a branch that a setting of the module turns off
        self.is_sure = True  # in code that every training pass runs, for its value
        self._results: dict[Any, _Value] = {}

    def read(self, pairs: Iterable[tuple[nn.Module, WholeWeight]]) -> None:
        self.uses.reads.update(pairs := list(pairs))
        self.uses.sure_reads.update(pairs if self.is_sure else ())
        if not self.is_dormant:
            self.uses.read_now.update(weight for runner, weight in pairs if runner is not weight.holders[0][0])

    @contextlib.contextmanager
    def branch(self, is_sure: bool, is_dormant: bool = False) -> Iterator[None]:
        before = self.is_sure, self.is_dormant
        self.is_sure, self.is_dormant = self.is_sure and is_sure, self.is_dormant or is_dormant
        yield
        self.is_sure, self.is_dormant = before

    def follow(self, function: Any, args: list[_Value], kwargs: dict[str, _Value], depth: int) -> _Value:
        """Read a function that is handed these modules, and return the modules that it may return."""
        function = syntax.plain_function(function)
        if function is None or depth > _MAX_DEPTH:
            return _NOTHING
        code = function.__code__
        scope = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
        if code.co_flags & inspect.CO_VARARGS:
            scope[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = _box(_union(args[code.co_argcount :]))
        key = (function, self.is_sure, self.is_dormant, frozenset(item for item in scope.items() if item[1]))
        if key not in self._results:
            self._results[key] = _NOTHING  # ends recursion
            frame = _Frame(self, function, scope, depth)
            with self.branch(is_sure=True):  # an early return ends the certainty, in this function only
                for statement in syntax.statements(code, code.co_filename):
                    frame.visit(statement)
            self._results[key] = frame.returned
        return self._results[key]


class _Frame:
    """Reads one function. `visit` returns the modules that an expression may stand for."""

    def __init__(self, reader: _Reader, function: FunctionType, scope: dict[str, _Value], depth: int):
        self.reader, self.uses, self.function, self.scope = reader, reader.uses, function, scope
        self.depth, self.returned = depth, _NOTHING
        self.local_functions: dict[str, ast.FunctionDef] = {}
        self.imported: set[str] = set()
        self.sources: dict[str, list[ast.expr]] = defaultdict(list)  # what each local name was set to

    def visit(self, node: ast.AST, peek: bool = False) -> _Value:
        """With `peek`, a parameter is only looked at, in a way that its shard can answer."""
        match node:
            case ast.Name(id=name):
                return self.scope.get(name, _NOTHING)
            case ast.Attribute(value=owner, attr=name):
                return self.attribute(self.visit(owner, name in self.reader.looks), name, peek)
            case ast.Subscript(value=owner, slice=index):
                self.visit(index)
                members = self.members(self.visit(owner, peek), index, peek)
                return _box(members) if isinstance(index, ast.Slice) else members
            case ast.Call():
                return self.call(node, peek)
            case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                self.visit_children(node, peek=True)
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict():
                return _box(self.visit_children(node))
            case ast.Starred(value=inner):
                return self.members(self.visit(inner))
            case ast.IfExp() | ast.BoolOp():
                with self.reader.branch(is_sure=False):
                    return self.visit_children(node, peek)
            case ast.Expr():  # its value is dropped: a line of a log, say, or an edit in place
                with self.reader.branch(is_sure=False):
                    self.compute_with(self.visit_children(node))
            case ast.BinOp():
                return self.compute_with(self.visit_children(node))
            case ast.If(test=test, body=body, orelse=orelse):
                self.visit(test)
                is_on = self.setting_of(test)
                for statements, runs in ((body, is_on), (orelse, None if is_on is None else not is_on)):
                    with self.reader.branch(is_sure=runs is True, is_dormant=statements is body and runs is False):
                        self.visit_children(ast.Module(statements, []))
                    if runs is not False and statements and isinstance(statements[-1], ast.Return):
                        self.reader.is_sure = False
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp():
                for clause in node.generators:
                    self.assign(clause.target, self.members(self.visit(clause.iter)))
                    for condition in clause.ifs:
                        self.visit(condition)
                return _box(self.visit(node.elt))
            case ast.Assign(targets=targets, value=source):
                value = self.visit(source)
                for target in targets:
                    self.assign(target, value)
                    if isinstance(target, ast.Name):
                        self.sources[target.id].append(source)
            case ast.AnnAssign(target=target, value=ast.AST() as source) | ast.NamedExpr(target=target, value=source):
                return self.assign(target, self.visit(source))
            case ast.Return(value=ast.AST() as source):
                self.returned |= self.visit(source)
                if self.depth == 0:
                    self.compute_with(self.returned)
                    self.hand_out(source)
            case ast.FunctionDef(name=name):
                self.local_functions[name] = node
                self.visit_children(node)
            case ast.ImportFrom(names=aliases):
                self.imported.update(alias.asname or alias.name for alias in aliases)
            case ast.For(target=target, iter=source):
                self.assign(target, self.members(self.visit(source)))
                for statement in node.body + node.orelse:
                    self.visit(statement)
            case _:
                self.compute_with(self.visit_children(node))
        return _NOTHING

    def compute_with(self, value: _Value) -> _Value:
        """Listed parameters are read where they are used, not where they are listed. Returns the modules."""
        for runner, module, _, listing in value:
            if listing:
                weights = self.reader.tree.weights_in(module)
                self.uses.listed.update(weights)
                if not self.reader.is_dormant:
                    self.uses.listed_now.update((runner, weight) for weight in weights)
                # Keeping a whole model or tower unsharded on this evidence would cost too much.
                if module is not runner and not _holds_blocks(module) and not self.reader.is_dormant:
                    self.reader.read((runner, weight) for weight in weights)
        return frozenset(ref for ref in value if not ref.listing)

    def setting_of(self, test: ast.expr) -> bool | None:
        """Return the value in training of `self.flag` or `self.config.rate > 0`, if all instances have the same."""
        match test:
            case ast.BoolOp(op=ast.And(), values=parts):
                found = [self.setting_of(part) for part in parts]
                return False if False in found else all(found) or None
            case ast.Compare(left=setting, ops=[ast.Gt() | ast.NotEq()], comparators=[ast.Constant(0)]):
                return self.setting_of(setting)
        first, *path = ast.unparse(test).split(".")
        values: list[Any] = [ref.module for ref in self.scope.get(first, _NOTHING)]
        for name in path:
            values = [name == "training" or getattr(owner, "__dict__", {}).get(name, ...) for owner in values]
        settings = {bool(value) if isinstance(value, int | float | None) else None for value in values}
        return settings.pop() if len(settings) == 1 else None

    def visit_children(self, node: ast.AST, peek: bool = False) -> _Value:
        return _union(self.visit(child, peek) for child in ast.iter_child_nodes(node))

    def assign(self, target: ast.expr, value: _Value) -> _Value:
        match target:
            case ast.Name(id=name) if value:
                self.scope[name] = _union([self.scope.get(name, _NOTHING), value])
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                unnamed = frozenset(ref for ref in value if not _LISTINGS.get(ref.listing or ""))
                for part in parts:
                    self.assign(part, _box(value if part is parts[-1] else unnamed, False))
            case ast.Attribute(value=ast.Name(id="self")):  # a method gets the module itself, never a wrapper
                self.compute_with(value)
            case ast.Attribute(value=owner):
                self.handle(self.visit(owner))
            case ast.Subscript():
                self.visit(target)
                self.compute_with(value)
        return value

    def hand_out(self, result: ast.expr) -> None:
        """A parameter that `forward` returns, such as a bias to be added later, is read by the caller."""
        match result:
            case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Dict(values=parts):
                for part in parts:
                    self.hand_out(part)
            case ast.IfExp(body=first, orelse=second):
                self.hand_out(ast.Tuple([first, second]))
            case ast.Name(id=name) if name in self.sources:
                self.hand_out(ast.Tuple(self.sources.pop(name)))
            case ast.Attribute(value=owner, attr=name):
                for runner, module, *_ in self.visit(owner):
                    if weight := self.reader.tree.weight_of(_look_up(module, name)):
                        self.reader.read((parent, weight) for parent, _ in self.reader.tree.places[runner])

    def handle(self, refs: Iterable[_Ref]) -> None:
        modules = (ref for ref in refs if not ref.boxed and not ref.listing)
        self.uses.handled.update(ref.module for ref in modules if ref.module is not ref.runner)

    def refs(self, runner: nn.Module, found: Any, peek: bool) -> Iterator[_Ref]:
        """Yield what a real attribute's value amounts to. A parameter is a read."""
        if isinstance(found, nn.Module):
            if found in self.reader.tree:
                yield _Ref(runner, found)
        elif isinstance(found, nn.Parameter):
            if weight := self.reader.tree.weight_of(found):
                (self.uses.looks.update if peek else self.reader.read)([(runner, weight)])
        elif type(found) in (list, tuple, dict, OrderedDict):
            items = found.values() if isinstance(found, dict) else found
            if isinstance(next((item for item in items if item is not None), None), (nn.Module, nn.Parameter)):
                yield from (ref._replace(boxed=True) for item in items for ref in self.refs(runner, item, peek))

    def members(self, value: _Value, index: ast.expr | None = None, peek: bool = False) -> _Value:
        """Return what iterating over or indexing a value may give."""
        key = None
        with contextlib.suppress(ValueError, TypeError):
            key = ast.literal_eval(index) if index else None
        found: set[_Ref] = set()
        for runner, module, boxed, listing in value:
            if boxed or listing:
                found.add(_Ref(runner, module, listing=listing))
            elif hasattr(type(module := bare(module)), "__getitem__"):
                named = {**module._modules, **module._parameters}
                items = list(named.values())
                if isinstance(key, str) and key in named:
                    items = [named[key]]
                elif isinstance(key, int) and -len(items) <= key < len(items):
                    items = [items[key]]
                found.update(ref for item in items for ref in self.refs(runner, item, peek))
        return frozenset(found)

    def attribute(self, value: _Value, name: str, peek: bool, call: ast.Call | None = None) -> _Value:
        """Look `name` up on each module. A method counts as called even if it is only handed on."""
        if name in self.reader.call_names or not value:
            return value
        if name == "__class__":
            self.handle(value)
        found: set[_Ref] = set()
        methods: dict[Any, set[_Ref]] = defaultdict(set)
        for ref in value:
            runner, module, boxed, listing = ref
            if listing and name in ("values", "items", "data", "detach"):
                found.add(ref._replace(boxed=True, listing="named_parameters" if name == "items" else listing))
            elif listing:  # under FSDP1 a shard has another size, but a count of parameters is seldom computed with
                if name not in self.reader.looks | {"numel", "requires_grad_", "keys"}:
                    self.compute_with(frozenset([ref]))
            elif boxed:
                continue
            elif name in ("children", "named_children") or (name in ("values", "items") and _is_dict(module)):
                items = [*bare(module)._modules.values(), *(module._parameters.values() if _is_dict(module) else ())]
                found.update(_box(frozenset(r for item in items for r in self.refs(runner, item, peek))))
            elif name in _LISTINGS:
                if not (module._modules and peek):
                    found.add(_Ref(runner, module, boxed=True, listing=name))
            elif isinstance(item := _look_up(module, name), property):
                if not peek and name not in _SAME_WHEN_SHARDED:
                    methods[item.fget].add(ref)
            elif isinstance(item, MethodType) and isinstance(item.__self__, nn.Module):
                methods[item.__func__].add(_Ref(runner, item.__self__))
            elif isinstance(item, FunctionType) and call:
                found.update(self.follow(item, None, call))
            else:
                found.update(self.refs(runner, item, peek))
        if call:
            self.call_modules(frozenset(ref for ref in found if not ref.boxed), call)
            found = {ref for ref in found if ref.boxed}
        return _union([frozenset(found), *(self.follow(f, frozenset(refs), call) for f, refs in methods.items())])

    def follow(self, function: Any, receiver: _Value | None, call: ast.Call | None) -> _Value:
        args, kwargs = self.arguments_of(call) if call else ([], {})
        args = args if receiver is None else [receiver, *args]
        if not any(args) and not any(kwargs.values()):
            return _NOTHING
        return self.reader.follow(function, args, kwargs, self.depth + 1)

    def arguments_of(self, call: ast.Call) -> tuple[list[_Value], dict[str, _Value]]:
        args = [_NOTHING if _is_label(arg) else self.visit(arg) for arg in call.args]
        return args, {k.arg or "**": self.visit(k.value) for k in call.keywords}

    def call(self, node: ast.Call, peek: bool) -> _Value:
        match node:
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, name, *defaults]):
                value, rest = self.visit(owner), [self.visit(default) for default in defaults]
                if isinstance(name, ast.Constant):
                    return _union([self.attribute(value, str(name.value), peek), *rest])
                value = self.compute_with(value)
                items = [(r.runner, {**bare(r.module)._modules, **bare(r.module)._parameters}) for r in value]
                return frozenset(
                    ref for runner, of in items for item in of.values() for ref in self.refs(runner, item, peek)
                )
            case ast.Call(
                func=ast.Attribute(value=owner, attr="get_submodule" | "get_parameter"), args=[ast.Constant(str(path))]
            ):
                value = self.visit(owner)
                for part in path.split("."):
                    value = self.attribute(value, part, peek)
                return value
            case ast.Call(
                func=ast.Attribute(value=owner, attr="get_input_embeddings" | "get_output_embeddings" as name)
            ):
                # These try many names, so reading them would find weights that they never touch.
                asked = [(ref.runner, _ask(ref.module, name)) for ref in self.visit(owner) if not ref.boxed]
                return frozenset(ref for runner, found in asked for ref in self.refs(runner, found, peek))
            case ast.Call(func=ast.Attribute(value=owner, attr="unmerge")) if all(
                map(_is_plain_lora, self.visit(owner))
            ):
                return _NOTHING  # it edits weights, and only after a merge
            case ast.Call(func=ast.Name(id="isinstance"), args=[subject, classes]):
                names = self.class_names(classes)
                refs = self.visit(subject, peek=True)
                self.handle(r for r in refs if any(cls.__name__ in names for cls in type(bare(r.module)).__mro__))
                return _NOTHING
            case ast.Call(func=ast.Name(id="type" | "setattr"), args=[subject, *_]):
                self.handle(self.visit(subject, peek=True))
                return _NOTHING
            case ast.Call(func=ast.Lambda() as local):
                return self.call_local(local, node)
            case ast.Call(func=ast.Name(id=name)) if name in self.local_functions:
                local_function = self.local_functions.pop(name)  # ends recursion
                self.call_local(local_function, node)
                self.local_functions[name] = local_function
                return _NOTHING
            case ast.Call(func=ast.Name(id=name)) if name in _LOOKING:
                self.visit_children(node, peek=name == "hasattr")
                return _NOTHING
            case ast.Call(func=ast.Attribute(value=owner, attr="to" | "type_as"), args=[other], keywords=[]):
                self.visit(other, peek=True)  # only for its dtype and device
                return self.compute_with(self.visit(owner))
            case ast.Call(func=ast.Name(id="next"), args=[source, *_]):
                # A model's first parameter is fetched to learn its dtype or device.
                return self.members(self.visit(source, peek=True))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=sources) if name in _ITERATING:
                self.visit(node.func)
                return _box(_union(self.members(self.visit(source)) for source in sources))
            case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name)):
                return self.call_super(name, node)
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name not in self.reader.call_names:
                callee = self.visit(owner, name in self.reader.looks)
                result = self.attribute(callee, name, peek, node)
                if callee and all(_is_followed(_look_up(ref.module, name)) and not ref.listing for ref in callee):
                    self.arguments_of(node)
                    return result
            case _:
                result = _NOTHING
                if callee := self.visit(node.func):
                    self.call_modules(callee, node)
                    return result
        if function := syntax.plain_function(self.static(node.func)):
            return self.follow(function, None, node)
        args, kwargs = self.arguments_of(node)
        handed = self.compute_with(_union([*args, *kwargs.values()]))
        self.record_calls(handed)  # as `checkpoint(layer, x)` does
        opaque = isinstance(self.static(node.func), _OPAQUE) or getattr(node.func, "id", None) in self.imported
        for runner, module, boxed, _ in handed:  # code that cannot be read may want a single layer for its weights
            if opaque and not boxed and not module._modules:
                self.reader.read((runner, weight) for weight in self.reader.tree.weights_in(module))
        return result

    def call_local(self, function: ast.FunctionDef | ast.Lambda, node: ast.Call) -> _Value:
        args, kwargs = self.arguments_of(node)
        for name, value in (dict(zip((arg.arg for arg in function.args.args), args, strict=False)) | kwargs).items():
            self.assign(ast.Name(name), value)
        self.record_calls(_union([*args, *kwargs.values()]))
        self.compute_with(self.visit_children(function))
        return _NOTHING

    def call_super(self, name: str, node: ast.Call) -> _Value:
        self.arguments_of(node)
        owner, receivers = self.static(ast.Name("__class__")), defaultdict(set)
        for ref in self.scope.get(self.function.__code__.co_varnames[0], _NOTHING):
            if isinstance(owner, type) and isinstance(ref.module, owner):
                later = type(ref.module).__mro__[type(ref.module).__mro__.index(owner) + 1 :]
                receivers[next((vars(cls)[name] for cls in later if name in vars(cls)), None)].add(ref)
        return _union(self.follow(function, frozenset(refs), node) for function, refs in receivers.items())

    def call_modules(self, callees: _Value, node: ast.Call) -> None:
        if not callees:
            return
        self.record_calls(callees)
        args, kwargs = self.arguments_of(node)
        if self.compute_with(_union([*args, *kwargs.values()])):  # the callee may read the modules that it is handed
            receivers = defaultdict(set)
            for module in (bare(ref.module) for ref in callees):
                receivers[forward_of(module)].add(_Ref(module, module))
            for function, refs in receivers.items():
                self.follow(function, frozenset(refs), node)

    def record_calls(self, callees: _Value) -> None:
        calls = {(ref.runner, ref.module) for ref in callees if not ref.listing}
        self.uses.calls |= calls
        self.uses.sure_calls.update(calls if self.reader.is_sure else ())

    def static(self, node: ast.expr) -> Any:
        """Return the function, class or Python module that a name in the code refers to."""
        if isinstance(node, ast.Attribute) and isinstance(owner := self.static(node.value), (ModuleType, type)):
            return inspect.getattr_static(owner, node.attr, None)
        if not isinstance(node, ast.Name) or node.id in self.function.__code__.co_varnames:
            return None
        for name, cell in zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True):
            if name == node.id:
                with contextlib.suppress(ValueError):  # an empty cell
                    return cell.cell_contents
        return self.function.__globals__.get(node.id)

    def class_names(self, node: ast.expr) -> set[str]:
        """They go by name, so that a class imported inside the function counts."""
        names = set()
        for part in ast.walk(node):
            if isinstance(part, (ast.Name, ast.Attribute)):
                names.add(part.id if isinstance(part, ast.Name) else part.attr)
                found = self.static(part)
                names.update(
                    c.__name__ for c in (found if isinstance(found, tuple) else [found]) if isinstance(c, type)
                )
        return names - {"Module", "object"}


def _holds_blocks(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.ModuleList) for inner in module.modules())


def _is_plain_lora(ref: _Ref) -> bool:
    """A variant such as DoRA reads its adapters in ways that only `unmerge` gives away."""
    own = vars(ref.module)
    return "lora_A" in ref.module._modules and not own.get("lora_variant") and not any(own.get("use_dora", {}).values())


def _ask(module: nn.Module, getter: str) -> Any:
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError, TypeError):  # in a branch that this model never takes
        return None


def _is_dict(module: nn.Module) -> bool:
    return isinstance(bare(module), (nn.ModuleDict, nn.ParameterDict))


def _is_followed(item: Any) -> bool:
    return isinstance(item, (nn.Module, MethodType))


def _look_up(module: nn.Module, name: str) -> Any:
    """This is `getattr`, except that a property is returned and not run."""
    for table in (module._modules, module._parameters, module._buffers):
        if name in table:
            return table[name]
    if isinstance(found := getattr(type(module), name, None), property):
        return found
    if name in vars(module):
        return vars(module)[name]
    if found is not None:
        return getattr(module, name) if isinstance(found, FunctionType) else None
    if type(module).__getattr__ is nn.Module.__getattr__:
        return None
    try:  # a wrapper that passes attributes on
        return getattr(module, name)
    except Exception:  # in a branch that this model never takes
        return None
