"""A Ray driver whose groups of actors start at the same time, and must not be mixed up."""

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import plait


@ray.remote(num_cpus=0)
class Member:
    def meet(self, rank, label, name=None):
        with plait.init(rank=rank, size=2, store=name) as comm:
            return comm.all_gather_object(label)


ray.init()
placed = PlacementGroupSchedulingStrategy(ray.util.placement_group([{"CPU": 0.01}]))
loose = [Member.remote() for _ in range(2)]
bound = [Member.options(scheduling_strategy=placed).remote() for _ in range(2)]

calls = [m.meet.remote(rank, "loose") for rank, m in enumerate(loose)]
calls += [m.meet.remote(rank, "bound") for rank, m in enumerate(bound)]
assert ray.get(calls) == [["loose"] * 2] * 2 + [["bound"] * 2] * 2

calls = [
    m.meet.remote(rank, n, n)
    for n, *pair in zip("ab", loose, bound, strict=True)
    for rank, m in enumerate(pair)
]
assert ray.get(calls) == [["a"] * 2] * 2 + [["b"] * 2] * 2

again = loose[1].meet.remote(1, "actor")
assert (
    plait.init(rank=0, size=2).all_gather_object("driver") == ray.get(again) == ["driver", "actor"]
)


@ray.remote(num_cpus=0)
def task(rank, name):
    return plait.init(rank=rank, size=2, store=name).all_reduce(1)


def is_refused(call):
    try:
        ray.get(call)
    except (ValueError, plait.MismatchError) as error:
        return "Give each group a name" in str(error)
    return False


assert ray.get([task.remote(rank, "tasks") for rank in range(2)]) == [2, 2]
assert is_refused(task.remote(0, None))


@ray.remote(num_cpus=0)
class Critic:
    def meet(self, rank):
        plait.init(rank=rank, size=2).close()


# With actors for two groups, of any classes, these might be ranks of different ones.
critics = [Critic.remote() for _ in range(2)]
ray.get([each.__ray_ready__.remote() for each in critics])
assert all(map(is_refused, [each.meet.remote(rank) for rank, each in enumerate(critics)]))

print("all groups met")
