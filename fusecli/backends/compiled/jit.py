"""Turns LLVM IR into a function that can be called. The only module that loads llvmlite."""

import ctypes
from collections.abc import Callable
from functools import cache

import llvmlite.binding as llvm

from fusecli.backends.compiled.cache import CachedCode
from fusecli.backends.compiled.ir import Function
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


def compile_function(code: Function, target: Target) -> Callable[..., None]:
    """The result takes addresses and integers, and runs without the GIL."""
    text = str(code)
    cached = CachedCode(f"{llvm.llvm_version_info} {target} {text}")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), target_machine(target))
    engine.set_object_cache(lambda _module, machine_code: cached.save(machine_code), lambda _module: cached.load())
    engine.finalize_object()
    address = engine.get_function_address(code.name)
    # The machine code must outlive every thread that runs it, so the engine is never freed.
    engine.detach()
    types = [ctypes.c_void_p if value.kind.endswith("*") else ctypes.c_int64 for value in code.arguments]
    return ctypes.CFUNCTYPE(None, *types)(address)
