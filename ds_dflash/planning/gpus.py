"""GPUs by their published peaks, and the share of each peak that our kernels reach."""

from dataclasses import dataclass, replace
from typing import Literal

from ds_dflash.config.arguments import check_positive
from ds_dflash.config.models import Precision
from ds_dflash.errors import UserError

AttentionKernel = Literal["packed", "cudnn", "paged"]
"""The first is for a packed row. The others are for the passes of a long conversation."""

# On an H100 or H200. benchmarks/README.md says which measurement gave each.
_MATMUL_EFFICIENCY = 0.68
_ATTENTION_EFFICIENCY = {"packed": 0.35, "cudnn": 0.56, "paged": 0.21}
_RECURRENCE_EFFICIENCY = 0.03
_STREAM_EFFICIENCY = 0.9
_GATHER_EFFICIENCY = 0.8


@dataclass(frozen=True)
class Gpu:
    """A model of GPU. Its methods give the seconds for so many FLOPs or bytes."""

    title: str
    gib: float
    """The memory that a process can have, which is a little less than the nominal size."""
    tb_per_s: float
    """The memory's bandwidth."""
    fp32_tflops: float
    bf16_tflops: float
    """Without sparsity."""
    fp8_tflops: float | None
    hopper: bool = False
    """Whether it is of NVIDIA's Hopper generation. Our own attention kernels run only on those."""
    calibrated: bool = False
    """The estimate has been compared with runs on this GPU."""

    @property
    def has_fp8(self) -> bool:
        return self.fp8_tflops is not None

    def matmul(self, flops: float, precision: Precision) -> float:
        peaks = {"fp32": self.fp32_tflops, "bf16": self.bf16_tflops, "fp8": self.fp8_tflops}
        peak = peaks[precision]
        if peak is None:
            raise UserError(
                f"The {self.title} has no FP8 units; "
                "use bf16 for train.precision and target.precision."
            )
        return flops / (peak * 1e12 * _MATMUL_EFFICIENCY)

    def attention(
        self, flops: float, precision: Precision, kernel: AttentionKernel = "packed"
    ) -> float:
        peak = self.fp32_tflops if precision == "fp32" else self.bf16_tflops
        return flops / (peak * 1e12 * _ATTENTION_EFFICIENCY[kernel])

    def recurrence(self, flops: float) -> float:
        """For the FLOPs of a recurrent layer."""
        return flops / (self.bf16_tflops * 1e12 * _RECURRENCE_EFFICIENCY)

    def stream(self, size: float) -> float:
        """For contiguous bytes."""
        return size / (self.tb_per_s * 1e12 * _STREAM_EFFICIENCY)

    def gather(self, size: float) -> float:
        """For scattered bytes: the KV cache's pages, recurrent states, and experts."""
        return size / (self.tb_per_s * 1e12 * _GATHER_EFFICIENCY)

    def in_parallel(self, count: int) -> "Gpu":
        """So many of them as one, as under tensor parallelism with no cost for communication."""
        return replace(
            self,
            gib=self.gib * count,
            tb_per_s=self.tb_per_s * count,
            fp32_tflops=self.fp32_tflops * count,
            bf16_tflops=self.bf16_tflops * count,
            fp8_tflops=self.fp8_tflops and self.fp8_tflops * count,
        )


GPUS = {
    "h100": Gpu("H100 SXM", 79, 3.35, 67, 989, 1979, hopper=True, calibrated=True),
    "h200": Gpu("H200 SXM", 139, 4.8, 67, 989, 1979, hopper=True, calibrated=True),
    "h100-pcie": Gpu("H100 PCIe", 79, 2.0, 51, 756, 1513, hopper=True),
    "b200": Gpu("B200", 178, 7.7, 75, 2250, 4500),
    "a100": Gpu("A100 SXM 80 GB", 79, 2.039, 19.5, 312, None),
    "a100-40": Gpu("A100 40 GB", 39, 1.555, 19.5, 312, None),
    "l40s": Gpu("L40S", 44, 0.864, 91.6, 362, 733),
    "l4": Gpu("L4", 22, 0.3, 30.3, 121, 242),
}
GPUS["a100-80"] = GPUS["a100"]
_DEVICE_NAMES = {
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA B200": "b200",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA A100 80GB PCIe": "a100",
    "NVIDIA A100-SXM4-40GB": "a100-40",
    "NVIDIA A100-PCIE-40GB": "a100-40",
    "NVIDIA L40S": "l40s",
    "NVIDIA L4": "l4",
}
"""By the driver's whole name, since a longer one is another model or a MIG slice."""


def gpu_of_device(name: str, capacity: int | None = None) -> Gpu | None:
    """The GPU that the driver calls ``name``, with ``capacity`` bytes if given. None if unknown."""
    if name not in _DEVICE_NAMES:
        return None
    return find_gpu(_DEVICE_NAMES[name], capacity and capacity / 2**30)


def find_gpu(name: str, gib: float | None = None) -> Gpu:
    """The named GPU, with ``gib`` in place of its own memory if that is given."""
    gpu = GPUS.get(str(name).lower())
    if gpu is None:
        raise UserError(
            f"--gpu must be one of {', '.join(sorted(GPUS))}, not {name!r:.60}. "
            "Without it, plan measures."
        )
    if gib is None:
        return gpu
    check_positive("--gpu-gib", gib)
    return replace(gpu, gib=gib)
