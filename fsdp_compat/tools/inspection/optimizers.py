"""Checks the state of a saved optimizer against the weights and the number of steps that the run has taken."""

from collections.abc import Iterator

from fsdp_compat.fsdp.units import FLAT_PARAMETER, plain_name
from fsdp_compat.tools.inspection.faults import Fault, Flaw, reading
from fsdp_compat.tools.inspection.folders import Save
from fsdp_compat.tools.inspection.formats import Contents
from fsdp_compat.tools.inspection.stored import Shape, StoredTensor

Trained = dict[str, Shape | None]  # the parameters that have state, and their shapes if the state shows them
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_STATEFUL = ("betas", "momentum", "eps")  # plain SGD has no such setting, or has it at zero


class Optimizer:
    """What lies beside `param_groups` in a file."""

    def __init__(self, save: Save, contents: Contents) -> None:
        self.save, self.contents = save, contents
        groups = {key[2:]: value for key, value in contents.items() if key[0] == "param_groups"}
        self._has_state = any(key[0] in _STATEFUL and value for key, value in groups.items() if key)
        self._state = {(plain_name(key[1]), key[-1]): v for key, v in contents.items() if key[0] == "state" and key[2:]}
        self._moments = [
            (name, value)
            for (name, entry), value in self._state.items()
            if entry in _MOMENTS and isinstance(value, StoredTensor) and not value.by_rank
        ]
        shapes = {name: None for name, _ in self._state} | {name: stored.shape for name, stored in self._moments}
        # One process numbers its parameters, and FSDP names them.
        self.trained: Trained = {
            name: shape for name, shape in shapes.items() if not name.isdigit() and not name.endswith(FLAT_PARAMETER)
        }

    @classmethod
    def take_from(cls, save: Save, contents: Contents) -> list["Optimizer"]:
        """Each optimizer in a file, whose entries are removed from `contents`."""
        found = []
        for root in dict.fromkeys(key[: key.index("param_groups")] for key in contents if "param_groups" in key):
            own = [key for key in contents if key[: len(root) + 1] in ((*root, "state"), (*root, "param_groups"))]
            found.append(cls(save, {key[len(root) :]: contents.pop(key) for key in own}))
        return found

    def steps(self) -> int | None:
        """The most that any parameter has taken, if the optimizer counts them."""
        try:
            with reading(self.save.name):
                counts = [v for (_, entry), v in self._state.items() if entry == "step"]
                return max((int(v.read().max() if isinstance(v, StoredTensor) else v) for v in counts), default=None)
        except Fault:  # it is reported when all values are read
            return None

    def faults(self, shapes: dict[str, Shape], has_stepped: bool) -> Iterator[Fault]:
        """`shapes` are those of the weights beside it."""
        tensors = {key: value for key, value in self._state.items() if isinstance(value, StoredTensor)}
        if shares := sorted({name for (name, _), stored in tensors.items() if stored.boxes is None}):
            yield Fault(Flaw.ONE_RANK, "the pieces that are here do not make up the state of these", shares)
        slices = [
            name
            for name, stored in self._moments
            if shapes and len(stored.shape) == 1 and len(stored.pieces) == 1
            if (stored.shape != shapes[name] if name in shapes else stored.shape not in shapes.values())
        ]
        if slices:
            yield Fault(Flaw.FLAT, "the state of these parameters has the shape of no weight", sorted(set(slices)))
        if not self._state and self._has_state and has_stepped:
            yield Fault(Flaw.NO_OPTIMIZER, "it has no state for any parameter, though the run has taken steps")

    def without_state(self) -> list[str]:
        members = (value for key, value in self.contents.items() if key[0] == "param_groups" and "params" in key)
        names = {plain_name(name) for name in members if isinstance(name, str)}
        return sorted(names - {name for name, _ in self._state}) if self._state else []
