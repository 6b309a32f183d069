"""Every private part of torch that this package uses, under a plain name.

Any release of torch may change these, so check this file before raising the cap in pyproject.toml.
They are aliases, not wrappers, because many are called at every step.
"""

from functools import partial
from operator import attrgetter

import torch
from torch._C._dynamo import guards
from torch._decomp import decomposition_table
from torch.autograd import forward_ad
from torch.nn.modules import module
from torch.optim import optimizer
from torch.utils import _device, _python_dispatch

# Recording operators.
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
with_function_modes = torch._C._EnableTorchFunction
kernel_of = attrgetter("_op")  # An operator's function, without its Python wrapper.
arguments_of = attrgetter("_schema.arguments")
item_operator = torch.ops.aten._local_scalar_dense.default

# Compiling them.
DECOMPOSITIONS = decomposition_table  # Says some operators in terms of simpler ones.
onednn_linear = partial(getattr, torch.ops.mkldnn, "_linear_pointwise")  # Not every build has it.

# The modes that torch is in.
set_grad_enabled = torch._C._set_grad_enabled  # Much quicker than the context manager.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack
DefaultDeviceMode = _device.DeviceContext
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
current_transform = torch._C._functorch.peek_interpreter_stack  # Such as `vmap`, or else None.
forward_ad_level = partial(getattr, forward_ad, "_current_level")  # Negative when it is off.
VALIDATE_ARGS = "_validate_args"  # The attribute that makes distributions check their arguments.
BATCH_SHAPE = "_batch_shape"  # The attribute behind a distribution's `batch_shape`.

# Noticing changes.
dict_version = guards.dict_version  # Changes whenever the dict does, from the first call on.
LayoutCheck = partial(guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
version_of = attrgetter("_version")  # Counts the writes to a tensor in place.
storage_handle = attrgetter("_cdata")
count_storage_users = torch._C._storage_Use_Count  # Takes a `storage_handle`.

# The engine behind `backward`, without the checks of its arguments. Each hook table may be None.
run_backward = torch.autograd.Variable._execution_engine.run_backward
backward_hooks_of = attrgetter("_backward_hooks")
gradient_hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

# The attributes in which a module keeps its parts and hooks, and the hooks on all modules.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = [getattr(module, f"_global{name}") for name in MODULE_HOOKS]
# A module's `__call__` runs its COMPILED_CALL if it has one, and otherwise its PLAIN_CALL.
MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__
COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"
COMPILED_CHILD = "_orig_mod"  # What the result of `torch.compile` calls the module that it wraps.

# Optimisers.
norm_of_each = torch._foreach_norm
step_hooks_of = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOKS = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks
# A scheduler wraps the optimiser's `step` in a function with this mark, which sets HAS_STEPPED.
SCHEDULER_MARK, HAS_STEPPED = "_wrapped_by_lr_sched", "_opt_called"

# Typed storages, which torch's files still hold. Their public interface warns of deprecation.
typed_storage = partial(torch.storage.TypedStorage, _internal=True)
untyped_storage_of = attrgetter("_untyped_storage")
