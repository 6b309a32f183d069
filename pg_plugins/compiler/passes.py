"""Rewrites of a list of steps that leave its results and effects as they were."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from torch import Tensor

from pg_plugins.compiler.ir import Formula, Instruction, Step, identity, storage, storages

MAX_FUSED = 32  # maps in one loop. A longer one is slow to compile, and seldom used again.


def live_steps(steps: list[Step], outputs: Sequence[Any]) -> list[Step]:
    """The steps that an output or an effect depends on."""
    needed, live = storages(outputs), []
    for step in reversed(steps):
        if step.has_effect or needed & storages(step.outs):
            needed |= storages(step.args)
            live.append(step)
    return live[::-1]


def split(steps: list[Step], varying: Tensor) -> tuple[list[Step], list[Step]]:
    """The steps that do not depend on `varying`, and those that do."""
    stages: tuple[list[Step], list[Step]] = [], []
    dependent = {storage(varying)}
    for step in steps:
        depends = bool(dependent & storages(step.args + step.outs))
        stages[depends].append(step)
        if depends:
            dependent |= storages(step.outs)
    return stages


def hoist_draws(steps: list[Step]) -> list[Step]:
    """Moves calls that read nothing up to the effect before them, so native steps run unbroken."""
    moved: list[Step] = []
    earliest = 0
    for step in steps:
        position = earliest if step.kind == "call" and not step.args else len(moved)
        moved.insert(position, step)
        earliest = position + 1 if step.has_effect else earliest
    return moved


def fuse(steps: list[Step], wanted: Collection[int]) -> list[Step]:
    """Joins maps into loops. A result is stored if it is `wanted`, or another step reads it."""
    needed, fused = set(wanted), []
    for group in _groups(steps):
        fused.append(_as_one(group[::-1], needed) if group[0].kind == "map" else group[0])
        needed |= storages(fused[-1].args)
    return fused[::-1]


def _groups(steps: list[Step]) -> list[list[Step]]:
    """From last to first, each step joins the next group that it must precede, if it fits."""
    groups: list[list[Step]] = []
    next_write: dict[Hashable, int] = {}  # storage -> position of a group
    next_use: dict[Hashable, int] = {}
    for step in reversed(steps):
        reads, writes = set[Hashable](storages(step.args)), set[Hashable](storages(step.outs))
        if step.has_effect or step.failure:  # These keep their order.
            writes.add("the world")
        if step.has_effect and step.failure:
            writes.add("the branch")
        elif step.kind == "call":  # It might raise an error on data that a branch would turn away.
            reads.add("the branch")
        if step.has_effect and step.kind == "call":
            writes |= storages(step.args)
        bounds = [next_write.get(key, -1) for key in reads] + [next_use.get(x, -1) for x in writes]
        position = max(bounds)
        if position < 0 or not _fits(step, groups[position]):
            position = len(groups)
            groups.append([])
        groups[position].append(step)
        next_write |= dict.fromkeys(writes, position)
        next_use |= {key: max(next_use.get(key, -1), position) for key in reads | writes}
    return groups


def _fits(step: Step, group: list[Step]) -> bool:
    """Whether one loop can do them all, finishing each element before it begins the next."""
    first, members = group[0], [*group, step]
    if step.kind != "map" or first.kind != "map" or step.outs[0].shape != first.outs[0].shape:
        return False
    # A loop can fail in one way only, and none that may fail half way has an effect.
    outcomes = {(x.failure, x.has_effect) for x in members if x.failure or x.has_effect}
    if len(outcomes) > 1 or len(members) > MAX_FUSED:
        return False
    written = storages([x.outs for x in members])
    views = {identity(v) for x in members for v in x.args + x.outs if storage(v) in written}
    return len(views) == len(written)


def _as_one(group: list[Step], needed: Collection[int]) -> Step:
    args: dict[Hashable, Tensor] = {}
    made: dict[Hashable, Tensor] = {}
    for step in group:
        args |= {identity(x): x for x in step.args if identity(x) not in made}
        made[identity(step.outs[0])] = step.outs[0]
    numbers, instructions = {key: n for n, key in enumerate(args)}, []
    for n, step in enumerate(group, len(args)):
        operands = tuple(numbers[identity(x)] for x in step.args)
        instructions.append(Instruction(step.function, step.outs[0].numpy().dtype, operands))
        numbers[identity(step.outs[0])] = n
    effects = storages([step.outs for step in group if step.has_effect])
    outs = tuple(x for x in made.values() if storage(x) in needed or storage(x) in effects)
    formula = Formula(tuple(instructions), tuple(numbers[identity(x)] for x in outs))
    failure = next((step.failure for step in group if step.failure), None)
    return Step("map", formula, tuple(args.values()), outs, bool(effects), failure)


def share_memory(
    steps: list[Step], movable: dict[int, Tensor], lasting: Collection[int]
) -> dict[int, Tensor]:
    """The block for each movable result. Dead blocks are reused, to stay in cache."""
    last_use = {key: step for step in steps for key in storages((step.args, step.outs))}
    blocks: dict[int, Tensor] = {}
    free: dict[int, list[Tensor]] = defaultdict(list)  # by size
    for step in steps:
        for key in map(storage, step.outs):
            if key in movable and key not in blocks:
                spare = free[movable[key].untyped_storage().nbytes()]
                blocks[key] = spare.pop() if spare else movable[key]
        for key in storages((step.args, step.outs)):
            if key in blocks and key not in lasting and last_use[key] is step:
                free[movable[key].untyped_storage().nbytes()].append(blocks[key])
    return blocks
