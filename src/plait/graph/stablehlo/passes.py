"""The passes, in their order."""

from plait.graph.stablehlo.devices import devices_of
from plait.graph.stablehlo.editing import Operation, ancestors, within
from plait.graph.stablehlo.removal import remove_if_alone
from plait.graph.stablehlo.scattering import scatter_if_sliced
from plait.graph.stablehlo.sharding import drop_sharding
from plait.graph.stablehlo.sites import Site, find_sites

_MODULE = "builtin.module"


def run_passes(root: Operation, stated: int | None = None, unshards: bool = False) -> list[Site]:
    """Change a module in place. Those within it may each be for another number of devices."""
    with root.context, root.location:
        devices = {module: devices_of(module, stated) for module in [root, *within(root, _MODULE)]}
        homes = []
        for site in find_sites(root):
            assert site.op is not None
            homes.append((site, next(op for op in ancestors(site.op) if op.name == _MODULE)))
        # Backwards, so that a collective within the body of another goes first.
        for site, module in reversed(homes):
            remove_if_alone(site, devices[module])
        for site, module in homes:
            scatter_if_sliced(site, devices[module])
        for module in devices if unshards else ():
            if all(devices[each].total == 1 for each in [module, *within(module, _MODULE)]):
                drop_sharding(module)
        root.verify()
    return [site for site, _ in homes]
