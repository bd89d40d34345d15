"""The signs that NVIDIA's tools leave: the variables that say that we run under one, and their cryptic errors."""

import os
import re

COUNTER_PERMISSION = (
    "The driver lets only administrators read the GPU's performance counters (ERR_NVGPUCTRPERM). Run as root "
    "(in Docker, with --cap-add=SYS_ADMIN), or have an administrator put 'options nvidia "
    "NVreg_RestrictProfilingToAdminUsers=0' in a file in /etc/modprobe.d and reboot. Under WSL, allow the counters "
    "in the NVIDIA Control Panel's developer settings. Kernel times and our FLOP counts need no counters."
)
CPU_SAMPLING = (
    "nsys may not sample the CPU here, so it records no backtraces; kernels and ranges are not affected. Have an "
    "administrator run 'sysctl kernel.perf_event_paranoid=2' (in Docker, also pass --cap-add=SYS_ADMIN)."
)

_KNOWN_ERRORS = {
    r"ERR_NVGPUCTRPERM|permission to access NVIDIA GPU Performance Counters": COUNTER_PERMISSION,
    r"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED|multiple subscribers": (
        "CUPTI serves one profiler in a process, and a second one asked for it. Use one at a time: nsys, ncu, or "
        "torch.profiler (which Lightning's profiler='pytorch' and our timer='kernels' use). Under nsys or ncu, "
        "leave timer='auto'."
    ),
    r"Profiler is already enabled on this thread": (
        "Two of torch's profilers ran at once. emit_nvtx, torch.profiler and Lightning's profiler='pytorch' "
        "exclude each other: switch all but one off."
    ),
    r"CUPTI_ERROR_INSUFFICIENT_PRIVILEGES": (
        "This user may not use CUPTI. Run as root, or have an administrator set the driver option "
        "NVreg_RestrictProfilingToAdminUsers=0. timer='events' gives layer times without CUPTI."
    ),
    r"CUPTI_ERROR_NOT_INITIALIZED": (
        "CUPTI did not start. That is usual under old WSL drivers (WSL2 needs driver 525 or later on Windows 11, "
        "545 on Windows 10), and where the driver is older than torch's CUDA. Update the driver, or use "
        "timer='events', which needs no CUPTI."
    ),
    r"CUPTI_ERROR_(INVALID_DEVICE|NOT_SUPPORTED|NOT_COMPATIBLE|CMP_DEVICE_NOT_SUPPORTED)": (
        "This CUPTI does not support the GPU or its driver. Install a torch build whose CUDA is at least as new as "
        "the GPU, or use timer='events', which needs no CUPTI."
    ),
    r"CUPTI_ERROR_(VIRTUALIZED_DEVICE|CONFIDENTIAL_COMPUTING)": (
        "Profiling is switched off for this virtual or confidential-computing GPU. Ask the host's administrator to "
        "enable it, or use timer='events', which needs no CUPTI."
    ),
    r"libcupti\S*: cannot open shared object file": (
        "The CUPTI library is missing. Reinstall torch, which brings it, or add the CUDA toolkit's "
        "extras/CUPTI/lib64 to LD_LIBRARY_PATH."
    ),
    r"driver resource was unavailable|CUPTI_ERROR_HARDWARE_BUSY|Already under profiling": (
        "Another program is using the GPU's performance counters: usually DCGM, or a second profiler. Pause it "
        "('dcgmi profile --pause', and '--resume' afterwards) or wait for it, and run again."
    ),
    r"Profiling is not supported on (this )?device|ERR_NVGPU\b|ERR_NVCMPGPU|Skipping unsupported (device|chip)": (
        "This ncu does not support the GPU as it is set up. Recent releases need Turing or newer (for Volta use "
        "Nsight Compute 2025.2 or older, for Pascal 2019.5), and a GPU newer than ncu needs a newer ncu. SLI is "
        "unsupported, and WSL2 needs driver 525 or later (545 on Windows 10). 'ncu --list-chips' names the chips. "
        "'lightning-gpuprof nsys' and the callback need no counters."
    ),
    r"failed to connect to the CUDA driver|Driver could not be loaded|Found no NVIDIA driver": (
        "No NVIDIA driver answers. Check that nvidia-smi works; start a container with --gpus all, and keep the "
        "toolkit's 'stubs' folder out of LD_LIBRARY_PATH."
    ),
    r"LibraryNotLoaded": (
        "ncu could not load the driver's profiling library. The driver may not fit this ncu, or the container or "
        "sandbox may leave that library out. Use the ncu that came with the CUDA version which nvidia-smi shows, or "
        "run on the host. 'lightning-gpuprof nsys' and the callback need no counters."
    ),
    r"driver is not compatible with|driver version is insufficient|Insufficient driver|driver on your system is too": (
        "The NVIDIA driver is older than this tool or this CUDA needs. Update the driver, or install the release "
        "that came with the CUDA version which nvidia-smi shows."
    ),
    r"driver version \(?[\d.]*\)? ?is not supported by this build": (
        "The driver is newer than this nsys, which may miss kernels. Install a newer Nsight Systems."
    ),
    r"Failed to find metric": (
        "This GPU has no counter of that name. 'ncu --query-metrics' lists those that it has; with several kinds of "
        "GPU, select one kind with CUDA_VISIBLE_DEVICES."
    ),
    r"(Cannot|Failed to|Unable to) lock (the )?(GPU )?clock|LockingClocksFailed": (
        "ncu could not lock the GPU's clocks, which fails on MIG slices and shared GPUs. Pass --clock-control none."
    ),
    r"Failed to (open|create)\S* lock file|Failed to acquire the interprocess lock|InterprocessLockFailed": (
        "ncu cannot use its lock file in the temporary folder, usually because another user made it. Set TMPDIR to "
        "a folder of your own."
    ),
    r"No (kernels|ranges) were profiled|match only start/end ranges": (
        "ncu saw no kernel that it was asked for. Check that the program uses the GPU and reaches the selected "
        "steps. In a filter of your own, a push/pop range needs a closing slash and its domain: "
        "'lightning_gpuprof@forward/'."
    ),
    r"==ERROR== .*LaunchFailed": (
        "A kernel failed while ncu replayed it. That happens to kernels that talk to other processes, such as "
        "NCCL's, and when memory is short. Leave those kernels out, use a smaller batch, or pass "
        "--replay-mode application."
    ),
    r"Unexpected number of profiled kernels|Application replay requires": (
        "Application replay runs the program several times, and the runs launched different kernels. Seed it "
        "(seed_everything), switch cudnn.benchmark off and resume from no checkpoint; or pass --replay-mode kernel."
    ),
    r"No reports were generated": (
        "The capture never began, so nsys wrote nothing. The program must reach the selected steps, with a "
        "Lightning Trainer or lightning_gpuprof.profile, in an environment where lightning-gpuprof is installed."
    ),
    r"No CUDA events collected": (
        "nsys saw no CUDA work. Check that the model is on the GPU, that --trace includes cuda, and that no other "
        "profiler runs in the process."
    ),
    r"Importer binary and its dependencies were not found|Unable to retrieve the importer version": (
        "nsys could not turn its raw .qdstrm file into a report, as its importer is missing or lacks a library "
        "(often libdw). Install the full Nsight Systems package, then run its QdstrmImporter on the file."
    ),
    r"perf_event_open.*Fail|CPU (IP/backtrace )?sampling (is )?not supported": CPU_SAMPLING,
}
# Kineto names this error in a hint after every failure of CUPTI, whatever the cause.
_HINT = re.compile(r"If you see CUPTI_ERROR_INSUFFICIENT_PRIVILEGES\S*( refer to \S+)?")
_SIGNS = {
    "nsys": ("NSYS_PROFILING_SESSION_ID",),
    "ncu": ("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_NSIGHT_INJECTION_PORT_BASE", "NV_TPS_LAUNCH_TOKEN"),
}


def attached_tool() -> str | None:
    """The tool that this process runs under, by the variables that it sets."""
    return next((tool for tool, signs in _SIGNS.items() if any(sign in os.environ for sign in signs)), None)


def explain(output: str) -> list[str]:
    """The meaning and the fix of each known error in a tool's output, once each."""
    output = _HINT.sub("", output)
    return [meaning for pattern, meaning in _KNOWN_ERRORS.items() if re.search(pattern, output, re.IGNORECASE)]
