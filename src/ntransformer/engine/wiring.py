"""From a file and options to a plan, and from the plan to a runner."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ntransformer.compression.early_exit import EarlyExit
from ntransformer.compression.losses import describe_losses, redundant_layers
from ntransformer.compression.requantizer import Requantizer
from ntransformer.devices.cpu import device as cpu
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.engine.draft_worth import objection
from ntransformer.engine.layer_caps import cap_layers
from ntransformer.engine.modes import check_draft, fit_modes
from ntransformer.errors import BudgetError, DeviceError, InputError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.hardware import readers
from ntransformer.hardware.machine import Machine
from ntransformer.models import trace
from ntransformer.options.loading import Options, parse_rate, parse_size
from ntransformer.planning.cost import Rates
from ntransformer.planning.drafts import ModelDraft, SelfDraft
from ntransformer.planning.layout import Modes, lay_out
from ntransformer.planning.placement import Budget, Placement
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.ops import Program, matrices
from ntransformer.program.rewrites import Requantized, without_layers
from ntransformer.program.states import KV_TYPES
from ntransformer.progress import Progress, silent
from ntransformer.runtime.runner import Hook, Runner
from ntransformer.storage import available
from ntransformer.stored import cache_folder

if TYPE_CHECKING:
    from ntransformer.compression.calibration import Calibration, Calibrator
    from ntransformer.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)

GPU_ROWS, GPU_OUTPUTS = 2048, 256
CPU_ROWS, CPU_OUTPUTS = 512, 128
"""The largest batch. Beyond these a pass is bound by compute, so more rows only cost memory."""

TREE_NODES = 256
"""With a draft, one batch holds a tree of this many nodes and its root."""

SEQUENCES = 64
VRAM_MARGIN = 256 << 20
"""Left free when no budget is given, for the desktop to grow into."""

RAM_MARGIN = 2 << 30
PROCESS_RAM = 256 << 20
"""The least that Python and the tokenizer need beside the budget."""

# What `plan` assumes about a GPU that is not here: an RTX 3090 on PCIe 3 x16.
ASSUMED_VRAM = 24 << 30
ASSUMED_VRAM_OVERHEAD = 400 << 20
ASSUMED_RATES = (("vram", 850e9), ("link", 12e9))


@dataclass(frozen=True, slots=True)
class _Setup:
    """What planning and starting share."""

    file: ModelFile
    options: Options
    program: Program
    context: int
    threads: int
    cache: Path
    draft_file: ModelFile | None = None
    draft: Program | None = None
    calibration: "Calibration | None" = None

    @classmethod
    def of(cls, file: ModelFile, options: Options, draft_file: ModelFile | None) -> "_Setup":
        spec, program = trace(file.metadata, file.tensors)
        if (options.ctx_size or 0) > spec.context:
            log.warning("The context is limited to the model's own, %d tokens.", spec.context)
        if spec.head_size % KV_TYPES[options.kv_type].block_size:
            raise InputError(
                f"--kv-type {options.kv_type} does not suit a head size of {spec.head_size}. "
                "Use f16."
            )
        options = fit_modes(options, program)
        threads = options.threads or available.usable_cores()
        cache = cache_folder()
        setup = cls(file, options, program, options.context(spec.context), threads, cache)
        if draft_file is not None and options.spec == "auto" and not options.self_spec:
            draft = trace(draft_file.metadata, draft_file.tensors)[1]
            check_draft(draft)
            setup = replace(setup, draft_file=draft_file, draft=draft)
        if setup.self_spec or options.requant_q4k or options.skip_threshold is not None:
            setup = replace(setup, calibration=setup.calibrator().recall())
        return setup

    @property
    def self_spec(self) -> bool:
        return self.options.self_spec and self.options.spec == "auto"

    def calibrator(self) -> "Calibrator":
        from ntransformer.compression.calibration import Calibrator

        return Calibrator(self.file, self.program, self.context, self.cache)

    def calibrated(self, options: Options, progress: Progress) -> "_Setup":
        """Loads the exact model on the device and within the budgets of `options`, for one pass."""
        calibrator = self.calibrator()
        plain = replace(options.exact(), spec="off", cpu_assist="off", parallel=1)
        exact = _Setup(self.file, plain, self.program, calibrator.context, self.threads, self.cache)

        def load(survey: Hook) -> Runner:
            with ExitStack() as cleanup:
                gpu = _open_gpu(exact, cleanup, quiet=True)
                plan = exact.plan(_budget(plain, gpu, within_means=True), gpu, {}, progress)
                return _load(exact, plan, gpu, cleanup, progress, survey)

        log.info("Calibrating, once for this model.")
        return replace(self, calibration=calibrator.measure(load, progress))

    def place(self, budget: Budget) -> tuple[Placement, ModelDraft | SelfDraft | None]:
        options, program, known = self.options, self.program, self.calibration
        on_gpu, parallel = budget.vram is not None, options.parallel
        rows, outputs = (GPU_ROWS, GPU_OUTPUTS) if on_gpu else (CPU_ROWS, CPU_OUTPUTS)
        rows = max(parallel, min(rows, self.context * parallel))
        pages = -(-self.context // PAGE_SIZE)
        wanted = Capacity(
            rows=rows,
            outputs=min(rows, max(outputs, parallel)),
            sequences=parallel if program.recurrents else min(rows, max(SEQUENCES, parallel)),
            context=self.context,
            pages=max(pages, -(-options.kv_tokens // PAGE_SIZE))
            if options.kv_tokens
            else pages * parallel,
            kv_type=options.kv_type,
            states=parallel if program.recurrents else 0,
        )
        if known is not None and options.skip_threshold is not None:
            dropped = redundant_layers(known.cosines, options.skip_threshold)
            program = without_layers(program, dropped)
        nodes = options.draft_nodes or (TREE_NODES if self.draft or self.self_spec else 0)
        nodes = min(nodes, self.context * parallel)
        modes = Modes(
            tree_rows=nodes + 1 if nodes and options.spec != "off" else 0,
            draft_model=self.draft,
            self_spec=(known.importance if known else {}) if self.self_spec else None,
            low_bit_copies=options.low_bit_copies,
            requantize=options.requant_q4k,
        )
        on_cpu = partial(cpu.workspace_bytes, threads=self.threads)
        return lay_out(program, budget, wanted, cuda.workspace_bytes if on_gpu else on_cpu, modes)

    def plan(
        self,
        budget: Budget,
        gpu: "CudaDevice | None",
        given: dict[str, float],
        progress: Progress,
        afresh: bool = False,
    ) -> Plan:
        """Unless a size of tree is given, a draft that would not pay is left out."""
        machine = Machine(gpu, self.threads, self.cache, afresh=afresh, progress=progress)
        given = readers.assumed_rates(self.options) | given
        if self.options.draft_nodes or not (self.draft or self.self_spec):
            return self._plan(budget, machine, given)
        alone = replace(self, draft=None, options=replace(self.options, self_spec=False))
        try:
            drafting = self._plan(budget, machine, given)
        except BudgetError:
            if not self.self_spec:
                raise
            reason = "--self-spec is off: the budget has no room for a draft."
            return replace(alone._plan(budget, machine, given), why_no_draft=reason)
        plain = alone._plan(budget, machine, given, drafting.rates)
        why = objection(drafting, plain)
        return replace(plain, why_no_draft=why) if why else drafting

    def _plan(
        self, budget: Budget, machine: Machine, given: dict[str, float], rates: Rates | None = None
    ) -> Plan:
        options = self.options
        try:
            placement, draft = self.place(budget)
        except BudgetError:
            if options.requant_q4k and self.calibration is None:
                # Calibration will load the exact model, so the budget to name is that one's.
                replace(self, options=options.exact()).place(budget)
            raise
        placement = cap_layers(placement, options.max_vram_layers, options.max_ram_layers)
        rates = rates or machine.rates(
            placement,
            self.file,
            given,
            assist=options.cpu_assist != "off",
            direct=options.io != "buffered",
        )
        plan = make_plan(placement, rates, options.cpu_assist, tuple(given))
        cosines = self.calibration.cosines if self.calibration else {}
        return replace(
            plan, draft=draft, losses=tuple(describe_losses(options, placement, cosines))
        )


def plan_model(
    file: ModelFile,
    options: Options,
    link: str | float | None = None,
    disk: str | float | None = None,
    *,
    draft_file: ModelFile | None = None,
    progress: Progress = silent,
) -> Plan:
    """Budgets may exceed this machine's, and may describe a GPU that it lacks.

    Loads nothing, except to calibrate for `skip_threshold` if that has never been done.
    """
    setup = _Setup.of(file, options, draft_file)
    asked = (("link", link), ("disk", disk))
    given = {name: parse_rate(rate, f"--{name}") for name, rate in asked if rate is not None}
    if options.skip_threshold is not None and setup.calibration is None:
        setup = setup.calibrated(replace(options, vram=None, ram=None), progress)
    imagined = options.device == "auto" and (options.vram is not None or link is not None)
    with ExitStack() as cleanup:
        gpu = _open_gpu(setup, cleanup, quiet=imagined)
        budget = _budget(options, gpu, within_means=False)
        if gpu is None and imagined:
            vram = parse_size(
                "100%" if options.vram is None else options.vram, "--vram", ASSUMED_VRAM
            )
            budget = Budget(budget.ram, vram, ASSUMED_VRAM_OVERHEAD)
            given = dict(ASSUMED_RATES) | given
        return setup.plan(budget, gpu, given, progress)


def start(
    file: ModelFile,
    options: Options,
    progress: Progress = silent,
    *,
    measure_afresh: bool = False,
    draft_file: ModelFile | None = None,
) -> Runner:
    """`measure_afresh` times the machine again, so that `plan.rates` are this run's ceilings.

    Only `spec="auto"` loads a draft, be it `draft_file` or the model's own.
    """
    setup = _Setup.of(file, options, draft_file)
    if options.skip_threshold is not None and setup.calibration is None:
        setup = setup.calibrated(options, progress)
    while True:
        with ExitStack() as cleanup:
            gpu = _open_gpu(setup, cleanup)
            budget = _budget(options, gpu, within_means=True)
            plan = setup.plan(budget, gpu, {}, progress, measure_afresh)
            if setup.calibration is not None or not _needs_calibration(plan):
                _announce(setup, plan, gpu)
                threshold = options.early_exit
                hook = EarlyExit(plan.placement.program, threshold) if threshold else None
                return _load(setup, plan, gpu, cleanup, progress, hook)
        # A model that fits needs none, so it is only now known. It takes the device for itself.
        setup = setup.calibrated(options, progress)


def _needs_calibration(plan: Plan) -> bool:
    used = (matrix for op in plan.placement.program.ops for matrix in matrices(op))
    return isinstance(plan.draft, SelfDraft) or any(isinstance(m, Requantized) for m in used)


def _announce(setup: _Setup, plan: Plan, gpu: "CudaDevice | None") -> None:
    log.info(
        "%s: %.2f GB of weights in VRAM, %.2f in RAM and %.2f on the disk. Predicted: %.3g tok/s.",
        "CPU" if gpu is None else gpu.name,
        *(nbytes / 1e9 for nbytes in (plan.vram_bytes, plan.ram_bytes, plan.disk_bytes)),
        plan.predicted_decode_tok_s,
    )
    for loss in plan.losses:
        log.warning("%s", loss)
    if isinstance(plan.draft, SelfDraft):
        log.info("%s", plan.draft)
    elif plan.why_no_draft:
        log.warning("%s", plan.why_no_draft)
    elif setup.self_spec:
        log.warning("The whole model is resident, so --self-spec has nothing to save and is off.")


def _load(
    setup: _Setup,
    plan: Plan,
    gpu: "CudaDevice | None",
    cleanup: ExitStack,
    progress: Progress,
    hook: Hook | None,
) -> Runner:
    """On success the runner takes over what `cleanup` holds."""
    options, paths = setup.options, setup.file.paths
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
                setup.file,
                requantizer,
                setup.cache,
                setup.calibration.key,
                progress,
            )
            plan = replace(plan, placement=placement)

        reader = readers.open_reader(paths, options, plan, gpu, setup.cache, progress)
        cleanup.callback(reader.close)
        draft_reader = None
        if setup.draft_file is not None and plan.draft is not None:
            draft_reader = readers.open_file_reader(setup.draft_file.paths, options, plan)
            cleanup.callback(draft_reader.close)
        runner = Runner(
            plan,
            gpu or cpu.CpuDevice(setup.threads),
            reader,
            cpu.CpuDevice(setup.threads)
            if plan.cpu_takes_experts or any(plan.assisted.values())
            else None,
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
    budget = _budget(setup.options, gpu, within_means=False)
    try:
        setup.place(replace(budget, ram=available.UNLIMITED))
    except BudgetError:
        raise DeviceError(
            f"The GPU has {gpu.memory().free / 2**20:,.0f} MiB free, too little for this model "
            "and context. Close other programs or pass a shorter -c."
        ) from None


def _budget(options: Options, gpu: "CudaDevice | None", *, within_means: bool) -> Budget:
    def cap(flag: str, size: str | int, total: int, free: int) -> int:
        asked = parse_size(size, flag, total)
        if within_means and asked > free:
            log.warning("%s is more than is free; using %.1f GiB.", flag, free / 2**30)
            return free
        return asked

    free = available.free_ram()
    ram = max(0, free - max(PROCESS_RAM, min(RAM_MARGIN, free // 4)))
    if options.ram is not None:
        ram = cap("--ram", options.ram, available.total_ram(), max(0, free - PROCESS_RAM))
    if gpu is None:
        return Budget(ram)
    memory = gpu.memory()
    ours = memory.free + memory.context
    vram = max(0, ours - VRAM_MARGIN)
    if options.vram is not None:
        vram = cap("--vram", options.vram, memory.total, ours)
    return Budget(ram, vram, memory.context + cuda.DRIVER_RESERVE)
