"""From a file and options to a plan, and from the plan to a runner."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ntransformer.compression.early_exit import EarlyExit
from ntransformer.compression.requantizer import Requantizer
from ntransformer.devices.base import Device
from ntransformer.devices.cpu import device as cpu
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.engine.draft_files import (
    as_found,
    check_is_whole,
    is_side_file,
    trace_draft,
    with_side_file,
)
from ntransformer.engine.slow_disk import describe_disk
from ntransformer.errors import BudgetError, DeviceError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.hardware import readers
from ntransformer.hardware.budgets import find_budget
from ntransformer.hardware.machine import Machine
from ntransformer.hardware.pin_limit import find_pinning
from ntransformer.models import add_draft_head, draft_head_tensors, trace
from ntransformer.options.loading import Options, parse_rate, parse_size
from ntransformer.planning.context import in_words
from ntransformer.planning.drafts import ModelDraft, SelfDraft
from ntransformer.planning.modes import choose_source, fit_modes
from ntransformer.planning.pinning import FREE
from ntransformer.planning.placement import Budget
from ntransformer.planning.plan import Plan
from ntransformer.planning.planner import Hardware, Programs, fits, plan
from ntransformer.planning.rates import Rates
from ntransformer.program.ops import matrices
from ntransformer.program.rewrites import Requantized
from ntransformer.progress import Progress, silent
from ntransformer.runtime.ration import Rationed
from ntransformer.runtime.runner import Hook, Runner
from ntransformer.storage import available
from ntransformer.stored import cache_folder

if TYPE_CHECKING:
    from ntransformer.compression.calibration import Calibration, Calibrator
    from ntransformer.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)

# What `plan` assumes about a GPU that is not here: an RTX 3090 on PCIe 3 x16.
ASSUMED_VRAM = 24 << 30
ASSUMED_VRAM_OVERHEAD = 400 << 20
ASSUMED_RATES = (("vram", 850e9), ("link", 12e9))


@dataclass(frozen=True, slots=True)
class _Setup:
    """What planning and starting share."""

    file: ModelFile
    shards: ModelFile
    """The same, with any side file."""
    options: Options
    programs: Programs
    threads: int
    cache: Path
    draft_file: ModelFile | None = None
    """Of a draft model."""
    calibration: "Calibration | None" = None

    @classmethod
    def of(cls, file: ModelFile, options: Options, draft_file: ModelFile | None) -> "_Setup":
        """Refuses what no budget could help, before a GPU is opened."""
        check_is_whole(file)
        spec, program = trace(file.metadata, file.tensors)
        fitted = fit_modes(options, program, spec.context)[0]
        programs, shards = Programs(program, spec.context), file
        if draft_file is None or not options.drafts:
            draft_file = None
        elif is_side_file(draft_file):
            shards, draft_file = with_side_file(file, draft_file), None
        else:
            draft = trace_draft(draft_file)
            programs = replace(programs, draft_model=draft)
        if has_head := bool(draft_head_tensors(spec, shards.tensors)):
            add_head = partial(add_draft_head, metadata=shards.metadata, tensors=shards.tensors)
            programs = replace(programs, add_head=add_head)
        choose_source(fitted, has_model=draft_file is not None, has_head=has_head)
        if options.cpu_kernels is not None:
            cpu.CpuDevice(1, options.cpu_kernels).close()
        threads = options.threads or available.usable_cores()
        setup = cls(file, shards, options, programs, threads, cache_folder(), draft_file)
        if (fitted.self_spec and fitted.drafts) or options.requant_q4k or options.skip_threshold:
            setup = setup.knowing(setup.calibrator().recall())
        return setup

    def knowing(self, found: "Calibration | None") -> "_Setup":
        if found is None:
            return self
        programs = replace(self.programs, importance=found.importance, cosines=found.cosines)
        return replace(self, programs=programs, calibration=found)

    def calibrator(self) -> "Calibrator":
        from ntransformer.compression.calibration import Calibrator

        context = self.options.context(self.programs.context)
        return Calibrator(self.file, self.programs.model, context, self.cache)

    def calibrated(self, options: Options, progress: Progress) -> "_Setup":
        """Loads the exact model on the device and within the budgets of `options`, for one pass."""
        calibrator = self.calibrator()
        plain = replace(
            options.exact(),
            ctx_size=calibrator.context,
            spec="off",
            cpu_assist="off",
            parallel=1,
        )
        exact = replace(self, options=plain)

        def load(hook: Hook) -> Runner:
            with ExitStack() as cleanup:
                gpu = _open_gpu(exact, cleanup, quiet=True)
                hardware = exact.hardware(find_budget(plain, gpu, quiet=True), gpu, progress)
                planned = plan(exact.programs, hardware, plain)
                return _load(exact, planned, gpu, cleanup, progress, hook)

        log.info("Calibrating, once for this model.")
        return self.knowing(calibrator.measure(load, progress))

    def ready_to_plan(self, options: Options, progress: Progress) -> "_Setup":
        """Only calibration can tell which layers `skip_threshold` drops."""
        if self.options.skip_threshold is not None and self.calibration is None:
            return self.calibrated(options, progress)
        return self

    def hardware(
        self,
        budget: Budget,
        gpu: "CudaDevice | None",
        progress: Progress = silent,
        given: dict[str, float] | None = None,
        *,
        afresh: bool = False,
    ) -> Hardware:
        options = self.options
        given = readers.assumed_rates(options) | (given or {})
        pinning = FREE
        if gpu is not None:
            pinning = find_pinning(gpu, budget.ram, self.cache, progress, afresh=afresh)
        machine = Machine(
            gpu,
            self.threads,
            self.cache,
            isa=options.cpu_kernels,
            afresh=afresh,
            pinnable=pinning.nbytes,
            progress=progress,
        )
        rates = partial(
            machine.rates,
            file=self.shards,
            given=given,
            offload=options.cpu_assist != "off",
            direct=options.io != "buffered",
        )
        on_cpu = partial(cpu.workspace_bytes, threads=self.threads)
        workspace = on_cpu if budget.vram is None else cuda.workspace_bytes
        return Hardware(budget, workspace, rates, tuple(given), machine.correct, pinning)


def plan_model(
    file: ModelFile,
    options: Options,
    link: str | float | None = None,
    disk: str | float | None = None,
    *,
    draft_file: ModelFile | None = None,
    progress: Progress = silent,
    quiet: bool = False,
) -> Plan:
    """Budgets may exceed this machine's, and may describe a GPU that it lacks.

    Loads nothing, except to calibrate for `skip_threshold` if that has never been done.
    """
    options = as_found(options, draft_file)
    setup = _Setup.of(file, options, draft_file)
    asked = (("link", link), ("disk", disk))
    given = {name: parse_rate(rate, f"--{name}") for name, rate in asked if rate is not None}
    setup = setup.ready_to_plan(replace(options, vram=None, ram=None), progress)
    imagined = options.device == "auto" and (options.vram is not None or link is not None)
    with ExitStack() as cleanup:
        gpu = _open_gpu(setup, cleanup, quiet=imagined or quiet)
        budget = find_budget(options, gpu, within_means=False)
        if gpu is None and imagined:
            vram = parse_size(
                "100%" if options.vram is None else options.vram, "--vram", ASSUMED_VRAM
            )
            budget = Budget(budget.ram, vram, ASSUMED_VRAM_OVERHEAD)
            given = dict(ASSUMED_RATES) | given
        planned = plan(setup.programs, setup.hardware(budget, gpu, progress, given), options)
    for notice in () if quiet else planned.notices:
        log.warning("%s", notice)
    return planned


def plan_again(
    file: ModelFile, options: Options, draft_file: ModelFile, budget: Budget, rates: Rates
) -> Plan:
    """With what another plan has found out, so no device is opened and nothing is measured."""
    setup = _Setup.of(file, options, draft_file)
    hardware = replace(setup.hardware(budget, None), rates=lambda _: rates)
    return plan(setup.programs, hardware, options)


@contextmanager
def as_if_starting(
    file: ModelFile, options: Options, draft_file: ModelFile | None, progress: Progress
) -> Iterator[tuple[Programs, Hardware]]:
    """What `start` will plan with, for trying out options. It leaves the warnings to `start`."""
    setup = _Setup.of(file, options, draft_file).ready_to_plan(options, progress)
    with ExitStack() as cleanup:
        gpu = _open_gpu(setup, cleanup, quiet=True)
        yield setup.programs, setup.hardware(find_budget(options, gpu, quiet=True), gpu, progress)


def start(
    file: ModelFile,
    options: Options,
    progress: Progress = silent,
    *,
    measure_afresh: bool = False,
    draft_file: ModelFile | None = None,
    quiet: bool = False,
) -> Runner:
    """`measure_afresh` times the machine again, so that `plan.rates` are this run's ceilings.

    `draft_file` is a draft model or a side file, and is loaded only if `options.drafts`.
    `quiet` is for a load whose warnings another one gives.
    """
    options = as_found(options, draft_file)
    setup, again = _Setup.of(file, options, draft_file).ready_to_plan(options, progress), quiet
    while True:
        with ExitStack() as cleanup:
            gpu = _open_gpu(setup, cleanup, quiet=again)
            budget = find_budget(options, gpu, quiet=again)
            given = _slowed(gpu, options)
            hardware = setup.hardware(budget, gpu, progress, given, afresh=measure_afresh)
            planned = plan(setup.programs, hardware, options)
            if setup.calibration is not None or not _needs_calibration(planned):
                if not quiet:
                    _announce(setup, planned, hardware, gpu)
                threshold = options.early_exit
                hook = EarlyExit(planned.placement.program, threshold) if threshold else None
                runner = _load(setup, planned, gpu, cleanup, progress, hook)
                # A token that leaves early moves fewer bytes than a pass is counted to.
                runner.on_correction = None if hook else hardware.correct
                return runner
        # A model that fits needs none, so it is only now known. It takes the device for itself.
        setup, again = setup.calibrated(options, progress), True


def _slowed(gpu: "CudaDevice | None", options: Options) -> dict[str, float]:
    """Slows the link if that is asked for, and gives the rate to plan with."""
    if options.slow_link is None:
        return {}
    if gpu is None:
        log.warning("--link has no effect, since the model runs on the CPU.")
        return {}
    from ntransformer.hardware.slowing import slow_link

    return {"link": slow_link(gpu, parse_rate(options.slow_link, "--link"))}


def _needs_calibration(plan: Plan) -> bool:
    used = (matrix for op in plan.placement.program.ops for matrix in matrices(op))
    return isinstance(plan.draft, SelfDraft) or any(isinstance(m, Requantized) for m in used)


def _announce(setup: _Setup, plan: Plan, hardware: Hardware, gpu: "CudaDevice | None") -> None:
    options = setup.options
    log.info(
        "%s: %.2f GB of weights in VRAM, %.2f in RAM and %.2f on the disk. Context: %s. "
        "Predicted: %.3g tok/s.",
        "CPU" if gpu is None else gpu.name,
        *(nbytes / 1e9 for nbytes in (plan.vram_bytes, plan.ram_bytes, plan.disk_bytes)),
        in_words(plan.placement, options.context(setup.programs.context)),
        plan.predicted_decode_tok_s,
    )
    for warning in (*plan.notices, *plan.losses):
        log.warning("%s", warning)
    with_ram = partial(_with_ram, setup, hardware, plan.rates)
    if line := describe_disk(plan, options, setup.file.paths[0], with_ram):
        log.warning("%s", line)
    if plan.why_no_draft:
        asked = options.self_spec or setup.draft_file or setup.shards is not setup.file
        log.log(logging.WARNING if asked else logging.INFO, "%s", plan.why_no_draft)
    elif plan.draft is not None:
        log.info("%s", plan.draft)
    elif options.self_spec and options.drafts and not plan.placement.experts:
        log.warning("The whole model is resident, so --self-spec has nothing to save and is off.")


def _with_ram(setup: _Setup, hardware: Hardware, rates: Rates, ram: int) -> Plan:
    roomier = replace(hardware, budget=replace(hardware.budget, ram=ram), rates=lambda _: rates)
    return plan(setup.programs, roomier, setup.options)


def _load(
    setup: _Setup,
    plan: Plan,
    gpu: "CudaDevice | None",
    cleanup: ExitStack,
    progress: Progress,
    hook: Hook | None,
) -> Runner:
    """On success the runner takes over what `cleanup` holds."""
    options, paths = setup.options, setup.shards.paths
    with ExitStack() as loading:
        requantizer = None
        if setup.calibration is not None and _needs_calibration(plan):
            from ntransformer.compression.disk_copy import with_disk_copy
            from ntransformer.devices.cpu.quantizer import Quantizer

            quantizer = loading.enter_context(closing(Quantizer(setup.threads)))
            requantizer = Requantizer(quantizer, setup.calibration.columns)
            loading.callback(requantizer.close)
            placement, paths = with_disk_copy(
                plan.placement,
                setup.shards,
                requantizer,
                setup.cache,
                setup.calibration.key,
                progress,
            )
            plan = replace(plan, placement=placement)

        side = setup.shards.paths[len(setup.file.paths) :]
        reader = readers.open_reader(paths, options, plan, gpu, setup.cache, progress, side)
        cleanup.callback(reader.close)
        draft_reader = None
        if setup.draft_file is not None and isinstance(plan.draft, ModelDraft):
            draft_reader = readers.open_file_reader(setup.draft_file.paths, options, plan)
            cleanup.callback(draft_reader.close)
        offloads = plan.mailbox_rows or plan.top.mailbox_rows
        device: Device = gpu or cpu.CpuDevice(setup.threads, options.cpu_kernels)
        if gpu is not None and plan.rates.pinned < math.inf:
            device = cast("Device", Rationed(gpu, gpu.link, plan.rates.pinned))
        runner = Runner(
            plan,
            device,
            reader,
            cpu.CpuDevice(setup.threads, options.cpu_kernels) if offloads else None,
            progress,
            draft_reader=draft_reader,
            requantizer=requantizer,
            hook=hook,
        )
    cleanup.pop_all()
    return runner


def _open_gpu(setup: _Setup, cleanup: ExitStack, quiet: bool = False) -> "CudaDevice | None":
    options = setup.options
    if options.device == "cpu":
        return None
    from ntransformer.devices.cuda.presence import NoGpuError, check_driver

    try:
        check_driver()
        from ntransformer.devices.cuda.device import CudaDevice
        from ntransformer.devices.cuda.driver import Driver

        gpu = CudaDevice(Driver(int(options.device.partition(":")[2] or 0), setup.cache))
        with ExitStack() as trial:
            trial.callback(gpu.close)
            if options.device == "auto" and options.vram is None:
                _check_room(setup, gpu)
            cleanup.enter_context(trial.pop_all())
    except (DeviceError, BudgetError) as error:
        if options.device != "auto":
            raise
        expected = quiet or (isinstance(error, NoGpuError) and options.vram is None)
        reason = str(error).removesuffix(" Use --device cpu.")
        log.log(logging.INFO if expected else logging.WARNING, "Running on the CPU. %s", reason)
        return None
    return gpu


def _check_room(setup: _Setup, gpu: "CudaDevice") -> None:
    budget = replace(find_budget(setup.options, gpu, within_means=False), ram=available.UNLIMITED)
    if not fits(setup.programs, setup.hardware(budget, None), setup.options):
        raise DeviceError(
            f"The GPU has {gpu.memory().free / 2**20:,.0f} MiB free, too little for this model "
            "and context. Close other programs, or pass a shorter -c or --kv-type q8_0."
        )
