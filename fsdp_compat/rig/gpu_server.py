"""Importing this prepares the launcher's server for GPUs. A process that starts CUDA spoils it for its forks.

torchao and bitsandbytes ask what the card is while they are imported, and transformers and diffusers import them. So
a child asks for the server, which hands out the answers. Each rank gets torch's own functions back.
"""

import functools
import multiprocessing
import os
from types import SimpleNamespace
from typing import Any, NoReturn

import torch


def _describe_cards(pipe: Any) -> None:
    """torch's own records cannot be pickled."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    fields = ({name: getattr(card, name) for name in dir(card) if not name.startswith("_")} for card in cards)
    pipe.send([SimpleNamespace(**{k: v for k, v in each.items() if isinstance(v, int | str)}) for each in fields])


def _ask_a_child() -> list[SimpleNamespace]:
    """Not in a pool, whose threads would wait for the import of this module."""
    answers, pipe = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_describe_cards, args=(pipe,))
    child.start()
    pipe.close()
    cards = answers.recv()
    child.join()
    return cards


def _properties(cards: list[SimpleNamespace], device: Any = None) -> SimpleNamespace:
    return cards[torch.cuda._get_device_index(device, optional=True)]


def _refuse() -> NoReturn:
    """A library that needs more than answers fails to preload, and each rank that uses it imports it."""
    raise RuntimeError("the process that forks the ranks must not start CUDA")


def prepare() -> None:
    # After a collective has timed out, NCCL sleeps four times this long before it aborts: a minute by default.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250")
    properties = functools.partial(_properties, _ask_a_child())
    stand_ins = {"get_device_properties": properties, "current_device": lambda: 0, "_lazy_init": _refuse}
    originals = {name: getattr(torch.cuda, name) for name in stand_ins}
    os.register_at_fork(after_in_child=lambda: vars(torch.cuda).update(originals))
    vars(torch.cuda).update(stand_ins)


if torch.cuda.is_available():
    prepare()
