"""LLVM: compiling for a processor, and loading the result into this process."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any


@functools.cache
def llvm() -> Any:
    """It is not loaded if kernels are turned off."""
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


# LLVM optimises an instruction in 20 µs, and only translates it in two. Longer code
# outgrows the processor's caches, which then hold it up more than its quality does.
_MAX_OPTIMISED = 50_000


@dataclasses.dataclass(frozen=True)
class Machine:
    """It names no processor: scheduling for one doubles the time, and gains nothing."""

    triple: str
    features: str = ""

    @property
    def vector_bytes(self) -> int:
        """With narrower registers, two of them are used together."""
        return 64 if "+avx512f" in self.features.split(",") else 32

    def _target(self, level: int = 2) -> Any:
        triple, features = self.triple, self.features
        if triple.startswith("aarch64") and "windows" in triple:
            # LLVM cannot probe a large frame in an ELF object for that system. Its calls
            # are as on Linux, but for one register that it keeps for itself.
            triple, features = "aarch64-unknown-linux-gnu", f"{features},+reserve-x18"
        target = llvm().Target.from_triple(triple)
        # An object's code and its constants may be loaded any distance apart.
        options = {"reloc": "static", "codemodel": "large", "jit": True}
        # On many x86 processors these are slower than their accesses one by one.
        slow = ",+prefer-no-gather,+prefer-no-scatter" * ("+avx2" in self.features)
        return target.create_target_machine("", features + slow, opt=level, **options)

    def compile(self, text: str) -> bytes:
        """A module's object file. A context keeps its constants, so each has its own."""
        target = _compiler(self, 2 if text.count("\n") <= _MAX_OPTIMISED else 0)
        with (
            llvm().create_context() as context,
            llvm().parse_assembly(text, context) as module,
        ):
            module.triple, module.data_layout = target.triple, str(target.target_data)
            module.verify()
            return target.emit_object(module)

    def load(self, objects: Iterable[bytes]) -> Any:
        """An engine with `get_function_address`. The code lives as long as it does."""
        module = llvm().parse_assembly("")
        engine = llvm().create_mcjit_compiler(module, self._target())
        # It must start with a module, and would take longer to compile even an empty one
        # than to load the objects.
        engine.remove_module(module)
        for code in objects:
            engine.add_object_file(llvm().ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine


@functools.cache
def _compiler(machine: Machine, level: int) -> Any:
    """Its first module sets up its tables, which is a third of a short one's time."""
    return machine._target(level)


@functools.cache
def host() -> Machine:
    try:
        features = llvm().get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell them on every Arm system.
        features = ""
    return Machine(llvm().get_process_triple(), features)
