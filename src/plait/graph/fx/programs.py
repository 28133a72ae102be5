"""The pass over an `ExportedProgram`, whose signatures name the nodes that it replaces."""

import copy

from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument
from torch.fx import Node

from plait.graph.findings import Optimized
from plait.graph.fx import _compat
from plait.graph.fx.modules import duplicate, remove_in_place


def optimize_program(program: ExportedProgram) -> Optimized[ExportedProgram]:
    module = duplicate(program.graph_module)
    signature = copy.deepcopy(program.graph_signature)
    module_calls = copy.deepcopy(program.module_call_graph)
    specs = [spec.arg for spec in signature.output_specs]
    for entry in module_calls:
        specs += [*entry.signature.inputs, *entry.signature.outputs] if entry.signature else []
    tensors = [spec for spec in specs if isinstance(spec, TensorArgument)]

    def rename(old: Node, new: str, user: Node) -> None:
        for spec in tensors:
            if spec.name == old.name:
                spec.name = new

    parameters = signature.inputs_to_parameters
    weights = {
        node: program.state_dict[parameters[node.name]]
        for node in module.graph.find_nodes(op="placeholder")
        if node.name in parameters
    }
    with _compat.on_replacement(module, rename):
        findings = remove_in_place(module, weights)
    result = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict=dict(program.state_dict),
        range_constraints=dict(program.range_constraints),
        module_call_graph=module_calls,
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
        verifiers=program.verifiers,
    )
    _compat.copy_guards(program, result)
    return Optimized(result, findings)
