"""Partial reads and in-place writes are counted by the part that they touch."""

import pytest

from bench.compile import hlo, traffic

MODULE = """
%fused (table: f32[1000,8], ids: s32[2,1], rows: f32[2,8]) -> {result} {{
  %table = f32[1000,8] parameter(0)
  %ids = s32[2,1] parameter(1)
  %rows = f32[2,8] parameter(2)
  %first = {first}
  ROOT %root = {result} {root}
}}

ENTRY %main (a: f32[1000,8], b: s32[2,1], c: f32[2,8]) -> {result} {{
  %a = f32[1000,8] parameter(0)
  %b = s32[2,1] parameter(1)
  %c = f32[2,8] parameter(2)
  ROOT %launch = {result} fusion(%a, %b, %c), calls=%fused
}}
"""
TABLE, IDS, ROWS = 32000, 8, 64
EVERYTHING = TABLE + IDS + ROWS


@pytest.mark.parametrize(
    ("first", "result", "root", "read", "written"),
    [
        ("bf16[1000,8] convert(%table)", "bf16[2,8]", "gather(%first, %ids)", ROWS + IDS, ROWS // 2),
        ("f32[8,1000] transpose(%table)", "f32[8,2]", "dynamic-slice(%first, %ids)", ROWS + IDS, ROWS),
        ("f32[1000,8] bitcast(%table)", "f32[1000,8]", "scatter(%first, %ids, %rows)", 2 * ROWS + IDS, ROWS),
        ("f32[1000,8] negate(%table)", "f32[1000,8]", "scatter(%first, %ids, %rows)", EVERYTHING, TABLE),
        ("f32[1000,8] copy(%table)", "f32[1000,8]", "scatter(%first, %ids, %rows)", EVERYTHING, TABLE),
    ],
)
def test_a_fusion_touches_only_the_elements_that_it_needs(first, result, root, read, written):
    (launch,) = traffic.launches(hlo.parse(MODULE.format(first=first, result=result, root=root)))
    assert (launch.read, launch.written) == (read, written)
