"""Compiles kernels for a GPU that is not there, from the calls that would launch them on it.

The calls get CPU tensors, and nothing is computed. This replaces private parts of torch and Triton, and leaves their
caches full of the GPU, so it needs a process of its own.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import _recursive_joint_graph_passes
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ds_dflash.torch_private import tensors_in

CUDA = torch.device("cuda", 0)
PROCESSORS = 128


class Chip(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int
    """The most shared memory that one program can have."""


class Kernel(NamedTuple):
    name: str
    shared_bytes: int
    tensor_memory_columns: int
    """Only the large Blackwells have tensor memory."""


@contextlib.contextmanager
def pretend(chip: Chip) -> Iterator[list[Kernel]]:
    """In this block a launch only compiles its kernel for ``chip``, and adds it to the list."""
    major, minor = chip.capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    properties = SimpleNamespace(
        name="absent",
        gcnArchName="absent",
        major=major,
        minor=minor,
        multi_processor_count=PROCESSORS,
        shared_memory_per_block_optin=chip.shared_bytes,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: chip, get_current_stream=lambda _: 0
    )
    for_inductor = DeviceProperties("cuda", 0, PROCESSORS, target.arch, major, 65536, 1536, warp_size=32)
    kernels = []

    def record(metadata: dict[str, Any], **_: Any) -> None:
        kernels.append(Kernel(metadata["name"], metadata["shared"], metadata.get("tmem_size") or 0))

    def record_template(kernel, *_, **__):
        kernels.extend(_lay_out_template(kernel))

    def compile_only(kernel, grid):
        kernel.device_caches.clear()
        return partial(kernel.warmup, grid=grid)

    triton.runtime.driver.set_active(driver)
    # torch itself must still find no GPU, or it would ask the driver for more.
    cuda = mock.Mock(wraps=torch.cuda, is_available=lambda: True)
    patches = [
        mock.patch("ds_dflash.kernels.tiles.cuda", cuda),
        mock.patch("torch.cuda.get_device_properties", lambda *_: properties),
        mock.patch("torch.cuda.get_device_capability", lambda *_: chip.capability),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch("torch._C._cuda_getCurrentRawStream", None, create=True),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        # On a CPU it would refuse the backward pass.
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
        mock.patch.object(DeviceProperties, "create", lambda _: for_inductor),
        mock.patch.object(CachingAutotuner, "precompile", record_template),
        mock.patch.object(JITFunction, "__getitem__", compile_only),
        mock.patch.object(triton.knobs.compilation, "listener", record),
        inductor_config.patch(compile_threads=1, pattern_matcher=False, use_static_cuda_launcher=False),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield kernels


@contextlib.contextmanager
def tensors_on_gpu() -> Iterator[None]:
    """Have our operations take a CPU tensor for a GPU's, and so launch their Triton kernels."""
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        yield


def with_inductor(function):
    """Like ``torch.compile``, with inductor's code for the GPU. The results are empty tensors."""
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=_lower, decompositions=select_decomp_table())
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _lower(module, example_inputs):
    """Move a traced graph to the GPU, and have inductor write and compile its kernels."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    fake_mode = inputs[0].fake_mode
    with V.set_fake_mode(fake_mode):
        _recursive_joint_graph_passes(module)
    outputs = [node and node.meta["val"] for node in module.graph.output_node().args[0]]

    nodes = [node for part in module.modules() for node in part.graph.nodes]
    for node in nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
        if node.target is torch.ops.higher_order.flex_attention and len(outputs) > 1:
            # The backward pass needs it, and it is turned off for CPU tensors.
            node.update_arg(6, {**node.args[6], "OUTPUT_LOGSUMEXP": True})
    with contextlib.ExitStack() as stack:
        for tensor in tensors_in([node.meta.get("val") for node in nodes]):
            stack.callback(setattr, tensor, "fake_device", tensor.fake_device)
            tensor.fake_device = CUDA
        graph = GraphLowering(module, inputs, shape_env=fake_mode.shape_env)
        stack.enter_context(V.set_fake_mode(fake_mode))
        stack.enter_context(V.set_graph_handler(graph))
        stack.enter_context(V.set_debug_handler(DebugContext()))
        stack.enter_context(V.set_extern_kernel_nodes([]))
        graph.run(*inputs)
        graph.compile_to_module()

    def empty_like(fake):
        return None if fake is None else torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)

    return make_boxed_func(lambda *_: list(map(empty_like, outputs)))


class _LaidOut(BaseException):
    """Ends a compilation early. Inductor would log an ``Exception`` as a failure."""


def _lay_out_template(kernel) -> list[Kernel]:
    """Compile ``flex_attention``'s kernel until Triton has laid out its memory.

    The steps after that, LLVM and the assembler, take most of the time and change no size.
    """
    # Inductor's other kernels are elementwise or reductions, whose tiles it fits to the GPU itself.
    if kernel.heuristic_type != HeuristicType.TEMPLATE:
        return []
    found = []

    def stop(module, _):
        name = "flex_backward" if "backward" in kernel.fn.__name__ else "flex_forward"
        columns = module.get_int_attr("ttg.tensor_memory_size") or 0
        found.append(Kernel(name, module.get_int_attr("ttg.shared"), columns))
        raise _LaidOut

    with (
        mock.patch("triton.backends.nvidia.compiler.llvm.to_module", stop),
        mock.patch.object(triton.knobs.compilation, "always_compile", True),
        contextlib.suppress(_LaidOut),
    ):
        kernel._precompile_worker()
    assert found
    return found
