"""Stage 6: LLVM, through llvmlite."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as binding

from tdl.fuse.targets import cache


def build(
    text: str,
    triple: str,
    cpu: str,
    features: str,
    link: Callable[[binding.ModuleRef], None] | None = None,
    linked: str = "",
) -> bytes:
    """Object code for a CPU, or PTX. `link` may add a library, which `linked` identifies."""

    def compile_it() -> bytes:
        target = machine(triple, cpu, features)

        def optimized(*, fully: bool) -> binding.ModuleRef:
            module = parse(text, target)
            if link:
                link(module)
            optimize(module, target, fully)
            module.verify()  # Given invalid code, the back end would abort the process.
            return module

        try:
            module = optimized(fully=True)
        except RuntimeError:  # LLVM's combining of shuffles can put a use before its definition.
            module = optimized(fully=False)
        if triple.startswith("nvptx"):
            return target.emit_assembly(module).encode()
        return target.emit_object(module)

    return cache.cached(compile_it, text, triple, cpu, features, linked, _own_source())


def load(code: bytes, name: str) -> tuple[int, binding.ExecutionEngine]:
    """The address of a function in object code for the host, and what keeps it in memory."""
    target = machine(binding.get_process_triple(), "", "")
    engine = binding.create_mcjit_compiler(parse("", target), target)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name), engine


def machine(triple: str, cpu: str, features: str) -> binding.TargetMachine:
    _initialize()
    target = binding.Target.from_triple(triple)
    # As a JIT's: its code and constants may be loaded further apart than a 32-bit offset reaches.
    return target.create_target_machine(cpu, features, opt=2, jit=not triple.startswith("nvptx"))


def parse(text: str, target: binding.TargetMachine) -> binding.ModuleRef:
    # A context of its own frees all with the module, and keeps threads apart.
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{target.target_data}"\n'
    module = binding.parse_assembly(header + text, context := binding.create_context())
    # In a cycle, the garbage collector would free the context first, and then crash on the module.
    weakref.finalize(module, lambda kept: None, context)
    module.verify()
    return module


def optimize(module: binding.ModuleRef, target: binding.TargetMachine, fully: bool) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # The emitter has done it.
    passes = binding.create_pass_builder(target, options)
    if fully:
        manager = passes.getModulePassManager()
    else:
        manager = binding.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    manager.run(module, passes)
    # llvmlite's own `close` misses this, and leaks 60 kB for each kernel.
    binding.newpassmanagers.NewPassManager._dispose(manager)
    manager.detach()


@functools.cache
def _own_source() -> str:
    """This file holds LLVM's options, so cached code is only as good as its text."""
    return Path(__file__).read_text(encoding="utf-8")


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_target()
