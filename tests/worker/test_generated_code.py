"""The fingerprint of generated code, on the shapes of text that Inductor writes."""

import pytest

from speedtrap.core.diagnostics import OTHER_KERNELS, WRAPPER, Diagnostics
from speedtrap.worker.compiler import generated_code

MODULE = """# AOT ID: ['0_inference']
import torch
aten = torch.ops.aten
_frozen_param0 = None  # device(type='cuda', index=0) torch.float32 (4,) (1,) 7f00aa
# kernel path: /tmp/cache/ab/cab.py
triton_poi_fused_tanh_0 = async_compile.triton('triton_poi_fused_tanh_0', '''
import triton
@pointwise(triton_meta={'device': DeviceProperties(type='cuda', index=0, cc=90)}, inductor_meta={'backend_hash': 'AB'})
def triton_poi_fused_tanh_0(in_ptr0):
    tmp1 = libdevice.tanh(tmp0)
''', device_str='cuda')
cpp_fused_add_1 = async_compile.cpp_pybinding(['float*'], r'''
#include "/tmp/cache/pi/cpi.h"
    #pragma omp parallel num_threads(2)
''')
def call(args):
    with torch.cuda._DeviceGuard(0):
        # Topologically Sorted Source Nodes: [hidden]
        stream0 = get_raw_stream(0)
        triton_poi_fused_tanh_0.run(buf0, 64, stream=stream0)
def benchmark_compiled_module(times=10):
    compiled_module_main('None')
"""


def digest(*modules):
    return generated_code.digest(generated_code.sources_by_name(modules))


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("/tmp/cache", "/scratch/other", True),
        ("0_inference", "3_inference", True),
        ("7f00aa", "7e11bb", True),
        ("index=0", "index=3", True),
        ("stream0 = get_raw_stream(0)", "stream3 = get_raw_stream(3)", True),
        ("'AB'", "'CD'", True),
        ("[hidden]", "[renamed]", True),
        ("import torch\n", "import torch\nimport math\n", True),
        ("times=10", "times=20", True),
        ("libdevice.tanh", "libdevice.exp", False),
        ("num_threads(2)", "num_threads(4)", False),
        ("buf0, 64", "buf0, 128", False),
    ],
)
def test_only_the_code_counts(old, new, is_same):
    assert old in MODULE
    assert (digest(MODULE.replace(old, new)) == digest(MODULE)) == is_same


def test_the_order_of_graphs_does_not_count():
    other = MODULE.replace("tanh", "sin")
    assert digest(MODULE, other) == digest(other, MODULE) != digest(MODULE)


def test_a_large_model_keeps_its_slowest_kernels_in_little_room():
    sources = {f"cpp_fused_op{n}x": [generated_code.digest(n) * 40] for n in range(300)} | {WRAPPER: ["call"]}
    packed = generated_code.packed(sources, {"cpp_fused_op250x": 1.0})
    code = Diagnostics(packed_code=packed).code
    assert len(packed) <= 900
    assert code["cpp_fused_op250x"].source == sources["cpp_fused_op250x"][0]
    assert sum(kernel.copies for kernel in code.values()) == 301
    assert OTHER_KERNELS in code


@pytest.mark.parametrize("packed", ["", "not base 85 \N{SNOWMAN}", "c-pO1QES"])
def test_damaged_code_reads_as_none(packed):
    assert Diagnostics(packed_code=packed).code == {}


PROGRAM = """extern "C"  void  cpp_fused_relu_1(float* in_out_ptr0);
void AOTInductorModel::run_impl() {
    kernel = loadKernel("/tmp/cache/ab/cab.cubin");
    cpp_fused_relu_1(buf0);
}
extern "C"  void  cpp_fused_relu_1(float* in_out_ptr0,
                       float* out_ptr0)
{
    {
        clamp_min(tmp0);
    }
}
"""


def test_a_program_in_cpp_has_its_kernels_by_name():
    found = generated_code.sources_by_name([PROGRAM])
    assert ["clamp_min" in found[name][0] for name in (WRAPPER, "cpp_fused_relu")] == [False, True]
    assert "run_impl" in found[WRAPPER][0] and "run_impl" not in found["cpp_fused_relu"][0]
    assert digest(PROGRAM.replace("/tmp/cache", "/other")) == digest(PROGRAM) != digest(PROGRAM.replace("cab", "cxy"))
