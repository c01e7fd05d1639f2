"""GPUs by their published peaks, and the shares of those that our kernels reach on an H100 or H200."""

from dataclasses import dataclass, replace

from ds_dflash.config.arguments import check_positive
from ds_dflash.config.models import Precision
from ds_dflash.errors import UserError

# benchmarks/README.md says which measurement gave each.
_PRODUCTS, _ATTENTION, _RECURRENCE = 0.68, 0.35, 0.03
_STREAMED, _GATHERED = 0.9, 0.8


@dataclass(frozen=True)
class Gpu:
    """Its methods give seconds."""

    title: str
    gib: float
    """What a process can have, which is a little less than the nominal size."""
    tb_per_s: float
    fp32_tflops: float
    bf16_tflops: float
    """Without sparsity."""
    fp8_tflops: float | None
    hopper: bool = False
    """Only these have our own attention kernels."""
    calibrated: bool = False

    def products(self, operations: float, precision: Precision) -> float:
        peak = {"fp32": self.fp32_tflops, "bf16": self.bf16_tflops, "fp8": self.fp8_tflops}[
            precision
        ]
        if peak is None:
            raise UserError(
                f"The {self.title} has no FP8 units; use bf16 for train.precision and target.precision."
            )
        return operations / (peak * 1e12 * _PRODUCTS)

    def attention(self, operations: float, precision: Precision) -> float:
        return operations / (
            (self.fp32_tflops if precision == "fp32" else self.bf16_tflops) * 1e12 * _ATTENTION
        )

    def recurrence(self, operations: float) -> float:
        return operations / (self.bf16_tflops * 1e12 * _RECURRENCE)

    def stream(self, size: float) -> float:
        """For bytes that lie in a row."""
        return size / (self.tb_per_s * 1e12 * _STREAMED)

    def gather(self, size: float) -> float:
        """For bytes in many pieces: the cache's pages, recurrent states, and experts."""
        return size / (self.tb_per_s * 1e12 * _GATHERED)

    def times(self, count: int) -> "Gpu":
        """So many that work as one, with nothing lost between them."""
        sizes = ("gib", "tb_per_s", "fp32_tflops", "bf16_tflops", "fp8_tflops")
        return replace(
            self, **{name: getattr(self, name) and getattr(self, name) * count for name in sizes}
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


def find_gpu(name: str, gib: float | None = None) -> Gpu:
    """With ``gib`` in place of its own memory."""
    if (gpu := GPUS.get(str(name).lower())) is None:
        raise UserError(
            f"--gpu must be one of {', '.join(sorted(GPUS))}, not {name!r:.60}. Without it, plan measures."
        )
    if gib is None:
        return gpu
    check_positive("--gpu-gib", gib)
    return replace(gpu, gib=gib)
