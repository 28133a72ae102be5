"""Which collectives go, what takes their place, and those that only look as if they could go."""

import re

import pytest

import plait
from tests.frameworks.stablehlo.stablehlo_text import (
    GATHERING,
    KINDS,
    REDUCING,
    T,
    alone,
    collective,
    collectives_in,
    module,
    outcomes,
    single,
)

ONE = (1, 1)
ALL_REDUCE = collective("all_reduce", [[0]])


def check_kept(text, why, **options):
    result = plait.optimize(text, **options)
    assert outcomes(result) == ["kept"]
    assert why in result.findings[0].reason
    assert collectives_in(result.graph) == collectives_in(text)
    return result.graph


def check_removed(text, **options):
    result = plait.optimize(text, **options)
    assert outcomes(result) == ["removed"] * collectives_in(text).total() != []
    assert not collectives_in(result.graph)
    return result.graph


def check_forwarded(text, **options):
    assert re.search(r"\{\s*return %arg0 :", check_removed(text, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_groups_of_one_yield_the_operand(kind):
    check_forwarded(single(kind, alone(kind, 1), ONE))
    check_forwarded(single(kind, alone(kind, 3), (3, 2)))
    check_forwarded(single(kind, alone(kind, 3), (3, 2), channel=0))
    if kind in GATHERING:
        check_forwarded(single(kind, alone(kind, 6), (3, 2), channel=1, global_ids=True))
        check_forwarded(single(kind, alone(kind, 3), (3, 1), channel=1))
    else:
        check_forwarded(single(kind, alone(kind, 2), (3, 2), channel=1))


@pytest.mark.parametrize(
    ("kind", "length"), [("all_reduce", 6), ("all_gather", 12), ("reduce_scatter", 3)]
)
def test_a_channel_without_global_ids_joins_all_partitions(kind, length):
    text = single(kind, [[0]], (1, 2), channel=1, gives=f"tensor<{length}xi32>")
    check_kept(text, "it joins 2 devices")


@pytest.mark.parametrize("shape", ["0x0", "0x1"])
def test_no_groups_stand_for_everyone(shape):
    nobody = f"dense<> : tensor<{shape}xi64>"
    check_kept(single("all_reduce", nobody, (2, 1)), "it joins 2 devices")
    check_kept(single("all_reduce", nobody, (2, 3), channel=1), "it joins 6 devices")
    check_kept(single("all_reduce", nobody), "does not say how many")
    check_kept(single("collective_broadcast", nobody, ONE), "no groups")
    check_forwarded(single("all_reduce", nobody, ONE))
    check_forwarded(single("all_reduce", nobody, (1, 2)))


def test_padding_is_no_member_and_every_group_counts():
    check_forwarded(single("all_reduce", [[0, -1], [1, -1]], (2, 1)))
    check_kept(single("all_reduce", [[0, -1], [1, 2]], (3, 1)), "it joins 2 devices")
    check_kept(single("all_reduce", [[1, 2], [0, -1]], (3, 1)), "it joins 2 devices")


def test_a_splat_has_the_shape_of_its_type():
    check_forwarded(single("all_reduce", "dense<0> : tensor<1x1xi64>", ONE))
    check_forwarded(single("collective_permute", "dense<0> : tensor<1x2xi64>", ONE))


def test_groups_that_leave_a_device_out_are_not_trusted():
    check_kept(single("all_reduce", [[0]], (2, 1)), "do not name each device")


@pytest.mark.parametrize("grid", [None, (1, None)])
@pytest.mark.parametrize("kind", ["all_reduce", "collective_permute", "collective_broadcast"])
def test_a_missing_count_is_unknown_until_it_is_stated(kind, grid):
    text = single(kind, alone(kind, 1), grid, channel=1)
    check_kept(text, "does not say how many")
    check_kept(text, "", devices=2)
    check_forwarded(text, devices=1)


def test_groups_of_replicas_need_no_count_since_they_name_everyone():
    check_forwarded(single("all_reduce", [[0], [1]]))


@pytest.mark.parametrize(
    ("text", "devices", "found"),
    [
        (single("all_reduce", [[0]], (1, 2)), 1, "2"),
        (single("all_reduce", [[0]], ONE), 2, "1"),
        (single("all_reduce", [[0, 1]]), 1, "at least 2"),
        (single("all_reduce", [[0]], (None, 2)), 3, "a multiple of 2"),
        (single("all_reduce", [[0, 1, 2]], (None, 2)), 5, "a multiple of 2"),
        (module(f"%y = {ALL_REDUCE}", beside='sdy.mesh @m = <["a"=2, "b"=2]>'), 1, "at least 4"),
    ],
    ids=range(6),
)
def test_a_stated_count_must_fit_the_module(text, devices, found):
    with pytest.raises(ValueError, match=f"given as {devices}, but the module is for {found}$"):
        plait.optimize(text, devices=devices)


@pytest.mark.parametrize(
    "hint",
    [
        'mhlo.sharding = "{devices=[2]<=[2]}"',
        'mhlo.sharding = "{devices=[1,2]0,1 last_tile_dim_replicate}"',
        'mhlo.sharding = "{maximal device=1}"',
        'sdy.sharding = #sdy.sharding_per_value<[<mesh<["a"=2]>, [{"a"}]>]>',
        "sdy.sharding = #sdy.sharding_per_value<[<mesh<[], device_ids=[1]>, []>]>",
        r'mhlo.frontend_attributes = {xla.sdy.meshes = "{m = #sdy.mesh<[\22a\22=1, \22b\22=2]>}"}',
    ],
)
def test_shardings_show_that_there_are_several_devices(hint):
    body = f"%s = {collective('all_reduce', [[0]], channel=1)}\n"
    body += f"%y = stablehlo.negate %s {{{hint}}} : {T}"
    with pytest.raises(ValueError, match="given as 1, but the module is for at least 2"):
        plait.optimize(module(body), devices=1)
    check_kept(module(body, ONE), "does not say how many")


def test_a_module_that_contradicts_its_own_count_is_not_believed():
    body = f"%y = {collective('all_reduce', [[0]], channel=1)}"
    check_kept(module(body, ONE, beside='sdy.mesh @m = <["a"=2]>'), "does not say how many")


def test_a_huge_count_is_not_spelled_out():
    everyone = single("all_reduce", "dense<> : tensor<0x0xi64>", (1, None), channel=1)
    check_kept(everyone, f"it joins {10**15} devices", devices=10**15)
    check_kept(single("all_reduce", [[0]], (None, 1)), "do not name each", devices=10**15)
    check_kept(single("collective_permute", [[0, 0]]), "gets zeros", devices=10**15)


@pytest.mark.parametrize("element", ["i1", "ui8", "i32", "bf16", "f8E4M3FN"])
def test_a_permutation_without_pairs_yields_zeros(element):
    text = single("collective_permute", "dense<> : tensor<0x2xi64>", takes=f"tensor<2x{element}>")
    zero = r"(false|0|0\.0+e\+00)"
    assert re.search(
        rf"(%\w+) = stablehlo.constant dense<{zero}> .*\s+return \1", check_removed(text)
    )


@pytest.mark.parametrize(
    "kind", ["tensor<?xf32>", "tensor<2xf8E8M0FNU>", "tensor<2x!quant.uniform<i8:f32, 0.5:3>>"]
)
def test_zeros_that_no_constant_holds_keep_the_permutation(kind):
    text = single("collective_permute", "dense<> : tensor<0x2xi64>", ONE, takes=kind)
    check_kept(text, "no constant zero")


@pytest.mark.parametrize("kind", ["collective_permute", "collective_broadcast"])
def test_a_device_that_is_not_named_gets_zeros(kind):
    check_kept(single(kind, alone(kind, 2), (3, 1)), "gets zeros")
    check_kept(single(kind, alone(kind, 2)[1:], (2, 1)), "gets zeros")
    check_kept(single(kind, alone(kind, 2), (2, 3), channel=1), "gets zeros")
    check_kept(single(kind, alone(kind, 2), (3, 2)), "gets zeros")


def test_one_real_pair_keeps_a_permutation():
    text = single("collective_permute", [[0, 0], [1, 2], [2, 1]], (3, 1))
    check_kept(text, "from one device to another")


@pytest.mark.parametrize("kind", REDUCING)
def test_a_reduction_that_widens_leaves_a_conversion(kind):
    graph = check_removed(single(kind, [[0]], ONE, takes="tensor<6xf16>", gives="tensor<6xf32>"))
    assert "stablehlo.convert %arg0 : (tensor<6xf16>) -> tensor<6xf32>" in graph


def test_the_body_of_a_reduction_is_never_applied():
    check_forwarded(single("all_reduce", [[0]], ONE, operator="subtract"))
    inner = collective("all_reduce", [[0]], "%p", takes="tensor<i32>")
    inner = re.sub(r"%([pqr])\b(?!\))", r"%\1\1", inner)
    check_forwarded(single("all_reduce", [[0]], ONE).replace("%r =", f"%unused = {inner} %r ="))


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "all_to_all"])
def test_each_result_is_its_own_operand(kind):
    body = f"""
        %n = stablehlo.negate %x : {T}
        %a, %b = {collective(kind, [[0]], "%x, %n", takes=f"{T}, {T}")}
        %y = stablehlo.subtract %b, %a : {T}"""
    assert "stablehlo.subtract %0, %arg0" in check_removed(module(body, ONE))


def test_equal_shapes_prove_nothing():
    check_kept(single("all_to_all", [[0, 1]], (2, 1), parts=2), "it joins 2 devices")
    check_kept(single("all_gather", [[0, 1]], (2, 1), takes="tensor<?xi32>"), "it joins 2 devices")
    check_kept(single("collective_broadcast", [[1, 0]], (2, 1)), "it joins 2 devices")


def test_unequal_types_are_not_forwarded():
    graph = check_removed(single("all_gather", [[0]], ONE, gives="tensor<?xi32>"))
    assert "stablehlo.convert %arg0 : (tensor<6xi32>) -> tensor<?xi32>" in graph
    check_kept(single("all_gather", [[0]], ONE, gives="tensor<12xi32>"), "turns tensor<6xi32> into")


def along(*axes, mesh="@m"):
    parts = [
        f'#stablehlo.axis_ref<name = "{name}"{f", sub_axis_info = {part}" * bool(part)}>'
        for name, _, part in (axis.partition(":") for axis in axes)
    ]
    groups = f"#stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [{', '.join(parts)}]>"
    body = f"%y = {collective('all_reduce', groups, channel=1, global_ids=True)}"
    return module(body, (1, 4), beside='sdy.mesh @m = <["one"=1, "four"=4]>')


INLINE = (
    '#stablehlo.mesh<axes = [#stablehlo.mesh_axis<name = "one", size = 1>, '
    '#stablehlo.mesh_axis<name = "four", size = 4>]>'
)


@pytest.mark.parametrize("mesh", ["@m", INLINE], ids=["symbol", "inline"])
def test_groups_along_axes_of_a_mesh(mesh):
    check_forwarded(along("one", mesh=mesh))
    check_kept(along("four", mesh=mesh), "it joins 4 devices")
    check_kept(along("one", "four", mesh=mesh), "it joins 4 devices")
    check_kept(along("four:(2)2", mesh=mesh), "it joins 2 devices")


def test_groups_on_an_unknown_mesh_or_axis_are_kept():
    check_kept(along("one", mesh="@f"), "cannot be resolved")
    check_kept(along("other"), "cannot be resolved")


def nested(rows, grid):
    def step(operand):
        return collective("all_reduce", rows, operand)

    body = f"""
        %i = stablehlo.constant dense<0> : tensor<i32>
        %y = stablehlo.while(%v = %x) : {T} cond {{
            %seen = {step("%v")}
            %no = stablehlo.constant dense<false> : tensor<i1>
            stablehlo.return %no : tensor<i1>
        }} do {{
            %w = "stablehlo.case"(%i) ({{
                %a = {step("%v")}
                stablehlo.return %a : {T}
            }}, {{
                %b = func.call @g(%v) : ({T}) -> {T}
                stablehlo.return %b : {T}
            }}) : (tensor<i32>) -> {T}
            stablehlo.return %w : {T}
        }}"""
    callee = f"func.func private @g(%x: {T}) -> {T} {{ %y = {step('%x')} return %y : {T} }}"
    return module(body, grid, beside=callee)


def test_regions_and_private_functions_are_searched():
    check_removed(nested([[0], [1]], (2, 1)))
    result = plait.optimize(nested([[0, 1]], (2, 1)))
    assert outcomes(result) == ["kept"] * 3
    assert collectives_in(result.graph) == {"all_reduce": 3}


def manual(count):
    step = collective("all_reduce", alone("", count), "%v", channel=1, global_ids=True)
    whole = f"tensor<{6 * count}xi32>"
    body = f"""
        %y = sdy.manual_computation(%x) in_shardings=[<@m, [{{"b"}}]>]
            out_shardings=[<@m, [{{"b"}}]>] manual_axes={{"a", "b"}} (%v: {T}) {{
            %s = {step}
            sdy.return %s : {T}
        }} : ({whole}) -> {whole}"""
    return module(body, (1, count), whole, beside=f'sdy.mesh @m = <["a"=1, "b"={count}]>')


def test_a_manual_computation_stays_around_several_devices_only():
    graph = check_removed(manual(4))
    assert "sdy.manual_computation" in graph and "sdy.mesh" in graph
    check_forwarded(manual(1))
    assert "sdy" not in check_removed(manual(1))


def test_one_device_loses_its_shardings_and_its_ids():
    body = f"""
        %a = stablehlo.custom_call @Sharding(%x) {{mhlo.sharding = "{{replicated}}"}} : ({T}) -> {T}
        %b = stablehlo.custom_call @SPMDFullToShardShape(%a) : ({T}) -> {T}
        %c = sdy.sharding_constraint %b <@m, [{{"a"}}]> : {T}
        %id = stablehlo.partition_id : tensor<ui32>
        %y = stablehlo.custom_call @mine(%c, %id) {{mhlo.sharding = "{{manual}}",
            mhlo.frontend_attributes = {{xla.sdy.x = "", other = "y"}}}}
            : ({T}, tensor<ui32>) -> {T}
    """
    mesh = 'sdy.mesh @m = <["a"=1]>'
    graph = plait.optimize(module(body, ONE, beside=mesh)).graph
    assert not re.search("sdy|[sS]hard|partition_id", graph)
    assert '@mine(%arg0, %c) {mhlo.frontend_attributes = {other = "y"}}' in graph
    unknown = plait.optimize(module(body, beside=mesh)).graph
    assert all(word in unknown for word in ("@Sharding", "sdy.mesh", "partition_id", "{manual}"))


@pytest.mark.parametrize("dialect", ["stablehlo", "sdy"])
def test_complex_numbers(dialect):
    kind, value = "tensor<2xcomplex<f32>>", "dense<(1.000000e+00,2.000000e+00)>"
    body = f"""
        %c = {dialect}.constant {value} : {kind}
        %z = {collective("collective_permute", "dense<> : tensor<0x2xi64>", takes=kind)}
        %y = stablehlo.add %c, %z : {kind}"""
    graph = check_removed(module(body, ONE, kind))
    assert f"stablehlo.constant {value} : {kind}" in graph
    assert re.search(rf"(%\w+) = \S+ dense<0\.0+e\+00> .*\s.*convert \1 .* -> {kind}", graph)


def test_quantised_types_are_read():
    check_forwarded(single("all_gather", [[0]], ONE, takes="tensor<2x!quant.uniform<i8:f32, 0.5>>"))


def test_each_module_within_another_has_its_own_count():
    parts = [single("all_reduce", [[0]], grid, channel=1) for grid in (ONE, (1, 2), None)]
    assert outcomes(plait.optimize("".join(parts))) == ["removed", "kept", "kept"]


FUTURE = f"!stablehlo.future<{T}>"


def asynchronous(rows, grid, end=f'"stablehlo.async_done"(%future) : ({FUTURE}) -> {T}'):
    body = f"""
        %future = "stablehlo.async_start"(%x) ({{
            ^bb0(%v: {T}):
            %s = {collective("all_reduce", rows, "%v")}
            stablehlo.return %s : {T}
        }}) : ({T}) -> {FUTURE}
        %y = {end}"""
    return module(body, grid, beside=f"func.func private @wait({FUTURE}) -> {T}")


def test_an_asynchronous_collective_goes_with_its_start_and_end_or_not_at_all():
    check_forwarded(asynchronous([[0]], ONE))
    assert "async_done" in check_kept(asynchronous([[0, 1]], (2, 1)), "it joins 2 devices")
    passed_on = asynchronous([[0]], ONE, f"func.call @wait(%future) : ({FUTURE}) -> {T}")
    assert "async_start" in check_kept(passed_on, "passed on")


def test_operations_with_tokens_stay_on_one_device():
    token = "!stablehlo.token"
    channel = "is_host_transfer = true, channel_handle = #stablehlo.channel_handle<handle = 1"
    body = f"""
        %t0 = stablehlo.after_all : {token}
        %t1 = "stablehlo.send"(%x, %t0) {{{channel}, type = 2>}} : ({T}, {token}) -> {token}
        %a, %t2 = "stablehlo.recv"(%t1) {{{channel}, type = 3>}} : ({token}) -> ({T}, {token})
        %t3 = "stablehlo.outfeed"(%a, %t2) : ({T}, {token}) -> {token}
        %b, %t4 = "stablehlo.infeed"(%t3) : ({token}) -> ({T}, {token})
        %y = {collective("all_reduce", [[0]], "%b")}"""
    names = re.findall(r'"stablehlo\.(\w+)"', check_removed(module(body, ONE)))
    assert names == ["send", "recv", "outfeed", "infeed"]


def test_a_ragged_all_to_all_copies_even_on_one_device():
    body = f"%y = stablehlo.custom_call @ragged_all_to_all(%x, %x) : ({T}, {T}) -> {T}"
    assert "@ragged_all_to_all" in check_kept(module(body, ONE), "copies between offsets")


def test_a_collective_of_another_dialect_is_reported_and_kept():
    text = module(f'%y = "other.all_reduce"(%x) : ({T}) -> {T}', ONE)
    assert "other.all_reduce" in check_kept(text, "not one of StableHLO's")
