"""Times the library against the baseline on the CPU, prints the table, and saves it for the book.

Run it on an idle machine. The variants alternate, so that drift in the machine's speed affects
all of them, and each figure is the median over all of a variant's calls.
"""

import argparse
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch

from benchmarks import workloads
from benchmarks.cases import HEADLINE, SUITES, Case
from benchmarks.command_line import time_commands

ROUND_COUNT = 7
ROUND_SECONDS = 0.2  # or one call, if that takes longer
MEMORY_POLL_SECONDS = 0.002


def benchmark_variants(case: Case, variants: list[str]) -> dict[str, dict[str, float]]:
    """Return each variant's images a second, and the peak megabytes that its process gained."""
    rates: dict[str, list[float]] = {variant: [] for variant in variants}
    processes: dict[str, psutil.Process] = {}
    idle_bytes, peak_bytes = {}, dict.fromkeys(variants, 0)

    def sample_memory(variant: str) -> None:
        peak_bytes[variant] = max(peak_bytes[variant], processes[variant].memory_info().rss)

    with ExitStack() as stack:
        workers = {variant: stack.enter_context(ProcessPoolExecutor(1)) for variant in variants}
        for variant, worker in workers.items():
            processes[variant] = psutil.Process(worker.submit(os.getpid).result())
            idle_bytes[variant] = processes[variant].memory_info().rss
            warmup = worker.submit(workloads.prepare_workload, case, variant)
            while wait([warmup], MEMORY_POLL_SECONDS).not_done:  # polling would disturb a timing
                sample_memory(variant)
            warmup.result()
        for _ in range(ROUND_COUNT):
            for variant, worker in workers.items():
                rates[variant] += worker.submit(workloads.measure_rates, ROUND_SECONDS).result()
                sample_memory(variant)
    return {
        variant: {
            "images_per_second": statistics.median(rates[variant]),
            "megabytes": (peak_bytes[variant] - idle_bytes[variant]) / 1e6,
        }
        for variant in variants
    }


def benchmark_case(name: str, case: Case, ablations: list[str]) -> dict[str, Any]:
    """Time `case`, print its rows, and return them together with its sizes."""
    rows = benchmark_variants(case, ["baseline", "library", *ablations])
    baseline = rows["baseline"]
    for variant in ("library", *ablations):
        rate = rows[variant]["images_per_second"]
        print(
            f"{name if variant == 'library' else '  ' + variant:56} "
            f"{baseline['images_per_second']:8.0f} {rate:8.0f} "
            f"{rate / baseline['images_per_second']:6.2f} "
            f"{baseline['megabytes']:9.0f} {rows[variant]['megabytes']:8.0f}",
            flush=True,
        )
    return case._asdict() | rows


def main() -> None:
    # Imported here so that the baseline's process, which imports this module, has only torch.
    from capsnet_lib.experiments.result_store import PACKAGED_DIRECTORY, save_results
    from capsnet_lib.utils.devices import describe_hardware

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="speed", help="which network to time")
    parser.add_argument(
        "--only", nargs="+", help="time the cases whose names end with one of these; save nothing"
    )
    args = parser.parse_args()
    if "forkserver" in multiprocessing.get_all_start_methods():  # saves an import for each worker
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload(["benchmarks.preload"])

    hardware = describe_hardware(torch.device("cpu"))
    print(f"{hardware}, PyTorch {torch.__version__}\n\n{'images a second':>74} {'peak MB':>25}")
    print(f"{'':56} baseline  library  ratio  baseline  library")
    result = {"name": args.suite, "scale": "cpu", "hardware": hardware, "arrays": {}}
    cases = {
        name: benchmark_case(
            name, case, list(workloads.ABLATIONS) if case == HEADLINE and not args.only else []
        )
        for name, case in SUITES[args.suite].items()
        if not args.only or name.endswith(tuple(args.only))
    }
    if args.only:
        return
    if args.suite == "speed":
        result["command_seconds"] = command_seconds = time_commands()
        for command, seconds in command_seconds.items():
            print(f"{command:82} {seconds:6.1f} s")
    save_results(result | {"torch": str(torch.__version__), "cases": cases}, PACKAGED_DIRECTORY)


if __name__ == "__main__":
    main()
