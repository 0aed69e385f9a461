"""The device time of each kernel in a PEER layer's training step, by default and for other tile sizes."""

import argparse
import dataclasses
import importlib
import sys
import traceback
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.autograd import DeviceType

import peerage
from peerage.bench.case import SUITES, Case
from peerage.bench.implementations import build_layer, sample_input
from peerage.utils.devices import describe_device
from peerage.utils.markdown import format_markdown_table

# Each is `(module of peerage.ops.triton, setting, value)`. A setting is a constant of the module, or a launch
# option of all of its kernels. The slowest to compile are last, because a timeout may end the sweep.
_VARIANTS = [
    *(("gather", "_TILE_BYTES", value) for value in (4096, 16_384, 32_768)),
    *(("gather", "_WARP_LOAD_BYTES", value) for value in (256, 1024, 2048)),
    *(("gather", "num_warps", value) for value in (2, 8)),
    *(("rows", "_WARP_ELEMENTS", value) for value in (256, 512, 2048)),
    *(("rows", "_SEGMENT_LENGTH", value) for value in (32, 128)),
    *(("rows", "maxnreg", value) for value in (96, 168)),
    *(("sorting", "_BLOCK_SIZE", value) for value in (512, 4096)),
    *(("topk", "num_stages", value) for value in (1, 3)),
    *(("topk", "maxnreg", value) for value in (128, 168)),
]


class KernelTime(NamedTuple):
    milliseconds: float
    launch_count: float


class LayerStep:
    """A training step with a learning rate of 0, so that each variant must compute the same results."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.layer, self.device = build_layer(case, device), device
        self.optimizer = peerage.RowAdamW(self.layer.parameters(), lr=0.0)
        self.x, self.output_grad = (sample_input(case, case.input_shape, device) for _ in range(2))

    def run(self) -> list[Tensor]:
        """Return the output, the input's gradient, and the norm of the parameters' gradients."""
        x = self.x.detach().requires_grad_()
        (y := self.layer(x)).backward(self.output_grad)
        grad_norm = torch.nn.utils.clip_grad_norm_(self.layer.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [y.detach(), x.grad, grad_norm]

    def profile(self) -> dict[str, KernelTime]:
        """Return the time per step of each kernel, the slowest first. On the CPU, each op is a kernel."""
        is_cuda = self.device.type == "cuda"
        step_count, device_type = (5, DeviceType.CUDA) if is_cuda else (1, DeviceType.CPU)
        with torch.profiler.profile(acc_events=True) as profiler:
            for _ in range(step_count):
                self.run()
            if is_cuda:
                torch.cuda.synchronize()
        times = {
            event.key: KernelTime(
                (event.self_device_time_total if is_cuda else event.self_cpu_time_total) / 1000 / step_count,
                event.count / step_count,
            )
            for event in profiler.key_averages()
            if event.device_type == device_type and not event.is_user_annotation
        }
        return dict(sorted(times.items(), key=lambda item: item[1], reverse=True))


def override_setting(module_name: str, setting: str, value: int) -> AbstractContextManager[Any]:
    module = importlib.import_module(f"peerage.ops.triton.{module_name}")
    if setting.isupper():
        return mock.patch.object(module, setting, value)
    launch_kernel = module.launch_kernel
    return mock.patch.object(
        module, "launch_kernel", lambda *args, **options: launch_kernel(*args, **options | {setting: value})
    )


def print_profile(step: LayerStep) -> None:
    step.run()
    times = step.profile()
    total = KernelTime(*map(sum, zip(*times.values(), strict=True)))
    rows = [
        [name[:100], f"{time.milliseconds:.3f}", f"{time.launch_count:g}"]
        for name, time in ({"total": total} | times).items()
    ]
    print(format_markdown_table([["kernel", "ms per step", "launches per step"], *rows]))


def print_variant(step: LayerStep, title: str, expected: list[Tensor]) -> None:
    errors = [
        (a.float() - b.float()).norm() / b.float().norm() for a, b in zip(step.run(), expected, strict=True)
    ]
    error = float(torch.stack(errors).max())
    if not error <= 4 * torch.finfo(step.x.dtype).eps:
        raise ValueError(f"the results differ from the default's by a relative error of {error:.2g}")
    times = step.profile()
    own_times = (
        f"{name} {time.milliseconds:.3f}"
        for name, time in sorted(times.items())
        if name.startswith("peerage::") or (name.startswith("_") and name.endswith("_kernel"))
    )
    print(f"{title}: {sum(time.milliseconds for time in times.values()):.3f} ms ({', '.join(own_times)})")


def sweep_tiles(step: LayerStep) -> bool:
    """Print the kernels' times for each variant, and return whether all variants worked."""
    expected, has_failed = step.run(), False
    for _ in range(2):  # Their difference shows the noise.
        print_variant(step, "default", expected)
    for module_name, setting, value in _VARIANTS:
        title = f"{module_name}.{setting}={value}"
        try:
            with override_setting(module_name, setting, value):
                print_variant(step, title, expected)
        except Exception as error:  # A variant may exceed a hardware limit.
            print(f"{title}: {''.join(traceback.format_exception_only(error)).strip()}")
            step.optimizer.zero_grad()
            has_failed = True
    return not has_failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["profile", "sweep"])
    parser.add_argument("--tiny", action="store_true", help="run on the CPU, with TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    case, device = dataclasses.replace(SUITES["gpu"][0], keys="default"), torch.device("cuda")
    if arguments.tiny:
        case, device = Case(dim=16, heads=1, num_experts=16, k=2, dim_key=4, tokens=2), torch.device("cpu")
    print(f"{case.format_title()} on {describe_device(device)}")
    with peerage.use_backend("triton"):
        step = LayerStep(case, device)
        if arguments.mode == "profile":
            print_profile(step)
        elif not sweep_tiles(step):
            sys.exit(1)


if __name__ == "__main__":
    main()
