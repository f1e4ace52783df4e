import importlib
import tempfile

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime

import xnnconfigs
from xnnconfigs import configs
from xnnconfigs.compat.names import deserialize_pte_binary
from xnnconfigs.configs.samples import Net
from xnnconfigs.pipeline.prepare.functional import functional_copy
from xnnconfigs.pipeline.prepare.run import normalize
from xnnconfigs.pipeline.prepare.workspace import Workspace
from xnnconfigs.registry.selection import Selection


def export(function, *inputs, dynamic=None):
    module = function if isinstance(function, Net) else Net(lambda m, *x: m.f(*x))
    if module is not function:
        module.f = function
    return torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic and (dynamic,))


def runner(buffer, method="forward"):
    """Loads as a phone does: from a file, with the weight cache on."""
    runtime = Runtime.get()
    importlib.import_module("executorch.kernels.quantized")
    runtime.backend_registry.set_option("XnnpackBackend", {"weight_cache_enabled": True})
    with tempfile.NamedTemporaryFile(suffix=".pte") as file:
        file.write(buffer)
        file.flush()
        program = runtime.load_program(file.name)
    return lambda *inputs, name=method: program.load_method(name).execute(list(inputs))


def kernels(buffer):
    """The name of the kernel of each instruction that is not a delegate call."""
    plan = deserialize_pte_binary(buffer).program.execution_plan[0]
    calls = (instruction.instr_args for instruction in plan.chains[0].instructions)
    return [plan.operators[call.op_index].name for call in calls if hasattr(call, "op_index")]


def plugin(*configs):
    class Plugin:
        @xnnconfigs.hookimpl
        def xnnconfigs_configs(self):
            return configs

    return Plugin()


def registry(*configs):
    result = xnnconfigs.Registry(autoload=False)
    result.register(plugin(*configs), "mine")
    return result


def selection(*configs, disable=()):
    stock = XnnpackPartitioner().target_partitioner_configs.values()
    return Selection(registry(*configs), [], list(disable), stock, None, {})


def workspace(program, *configs):
    """A program as the first rewrite gets it."""
    space = Workspace(functional_copy(program), selection(*configs))
    normalize(space)
    return space


def folder_of(config):
    """The folder or file of xnnconfigs/configs that declares a built-in's cases."""
    return config.case_makers[0].__module__.split(".")[2]


def configs_in(folder):
    return [config for config in configs.xnnconfigs_configs() if folder_of(config) == folder]
