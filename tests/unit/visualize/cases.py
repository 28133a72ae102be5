from dataclasses import replace

import plait

# Each part ends or escapes from something in HTML, XML, JSON or a template.
AWKWARD = '</script><b id="x">\'&amp;]]><!--$data\\\x00\x1b\u202e\ud800'
SHOWN = '</script><b id="x">\'&amp;]]><!--$data\\\\x00\\x1b\\u202e\\ud800'


def simulated(source, topology, nbytes=1 << 20, **options):
    algorithm = plait.algorithms.get(*source.split("="))
    return plait.simulate(algorithm, plait.load_topology(topology), nbytes, **options)


def awkwardly_named():
    simulation = simulated("all_gather=ring", "switch:3")
    names = {"switches": (AWKWARD,), "labels": (AWKWARD,) * 3, "assumptions": (AWKWARD,)}
    return replace(
        simulation,
        schedule=replace(simulation.schedule, name=AWKWARD),
        topology=replace(simulation.topology, name=AWKWARD, **names),
    )
