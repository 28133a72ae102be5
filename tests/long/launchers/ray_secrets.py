"""A Ray driver with an actor on each of two nodes, which share no home folder."""

import os
import tempfile
from unittest import mock

import ray

import plait
from plait.bootstrap.rendezvous import direct


@ray.remote(num_cpus=1)
class Member:
    def meet(self, rank, has_token):
        mock.patch.object(direct, "_REFUSAL_SECONDS", 0.5).start()
        if not has_token:
            del os.environ["RAY_AUTH_TOKEN"]
        with tempfile.TemporaryDirectory() as os.environ["XDG_CONFIG_HOME"]:
            try:
                return plait.init(rank=rank, size=2).local_size
            except plait.MismatchError as error:
                return str(error)


ray.init()
members = [Member.remote() for _ in range(2)]
for has_token in True, False:
    seen = ray.get([each.meet.remote(rank, has_token) for rank, each in enumerate(members)])
    assert seen == [1, 1] if has_token else all("PLAIT_TOKEN=" in each for each in seen), seen
print("closed without a secret")
