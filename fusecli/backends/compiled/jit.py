"""Turns LLVM IR into a function that can be called. The only module that loads llvmlite."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import llvmlite.binding as llvm

from fusecli.backends.compiled.cache import CachedCode, Code
from fusecli.backends.compiled.ir import SYMBOL, Function
from fusecli.backends.compiled.target import Target, blocking_for


@cache
def host() -> Target:
    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    return Target(triple, cpu, features.flatten(), blocking_for(triple, cpu, features))


def target_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=1, jit=True)


def as_module(function: Function, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(str(function))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)  # which says how symbols are spelled
    return module


def load_function(write: Callable[..., Function], arguments: Sequence[object], target: Target) -> Callable[..., None]:
    """What `write(*arguments)` gives. It takes addresses and integers, and runs without the GIL."""
    cached = CachedCode(f"{llvm.llvm_version_info} {target} {write.__module__}.{write.__name__}{tuple(arguments)}")
    machine = target_machine(target)
    if not (code := cached.load()):
        function = write(*arguments)
        machine_code = machine.emit_object(as_module(function, machine))
        cached.save(code := Code(len(function.arguments), machine_code))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.machine_code))
    engine.finalize_object()
    address = engine.get_function_address(SYMBOL)
    # The machine code must outlive every thread that runs it, so the engine is never freed.
    engine.detach()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * code.parameters)(address)
