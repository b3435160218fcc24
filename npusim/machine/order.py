"""An order of one core's instructions that respects its pipes and flags."""

from collections import Counter, deque
from collections.abc import Sequence

from npusim.isa.instructions import PIPES, Barrier, Instruction, SetFlag, WaitFlag


def legal_order(stream: Sequence[Instruction]) -> tuple[list[int], list[int]]:
    """The places in the stream in an order that could run, and the waits that never end.

    This is program order, except that a pipe is held while its flag is still to be set.
    """
    held: dict[str, deque[int]] = {pipe: deque() for pipe in PIPES}
    flags: Counter[tuple[str, str, int]] = Counter()
    order: list[int] = []
    for place, instruction in enumerate(stream):
        if isinstance(instruction, Barrier) and any(held.values()):
            break
        held[instruction.pipe].append(place)
        awake = [instruction.pipe]
        while awake:
            queue = held[awake.pop()]
            while queue:
                head = stream[queue[0]]
                if isinstance(head, WaitFlag):
                    if not flags[head.key]:
                        break
                    flags[head.key] -= 1
                elif isinstance(head, SetFlag):
                    flags[head.key] += 1
                    awake.append(head.dst)
                order.append(queue.popleft())
    return order, sorted(queue[0] for queue in held.values() if queue)
