"""Every private DeepSpeed name that this package uses. tests/test_private_names.py watches them."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler, DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import zero_to_fp32
from deepspeed.utils.tensor_fragment import fragment_address
from deepspeed.utils.timer import NoopTimer
from torch import Tensor, nn

from lowrank_core._torch import after_this_backward
from lowrank_core.announce import check_release
from lowrank_core.comm.collectives import Group
from lowrank_core.patches import Patches
from lowrank_core.spans import even_share


def install(engine_class: Any) -> None:
    """Turn a new engine into an `engine_class` if that class wants it. Any other is built exactly as before."""
    signature = inspect.signature(DeepSpeedEngine.__init__)

    @Patches().around(DeepSpeedEngine, "__init__")
    def initialize(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        config = given["config_class"]._param_dict

        def turn(optimizer: Any) -> None:
            is_plain, self.__class__ = type(self) is DeepSpeedEngine, engine_class
            check_release("deepspeed", deepspeed.__version__)
            _set_device(given["args"])
            engine_class.check(config, optimizer, is_plain and _only_splits_sequences(given.get("mpu")))

        def configure_what_is_made(factory: Callable[..., Any], model_parameters: Any) -> None:
            """A function that makes the optimizer shows its kind only once DeepSpeed has called it."""
            del self._configure_optimizer
            if engine_class.wanted(config, optimizer := factory(model_parameters)):
                turn(optimizer)
            self._configure_optimizer(optimizer, model_parameters)

        if engine_class.wanted(config, given.get("optimizer")):
            turn(given.get("optimizer"))
        elif callable(given.get("optimizer")):
            self._configure_optimizer = configure_what_is_made
        if given.get("optimizer") is not None or config.get("optimizer"):
            engine_class.make_way_for(config, given["model"])
        stock(self, *args, **kwargs)


def _set_device(args: Any) -> None:
    """Do now what the engine's `_set_distributed_vars` does only after lowrank's first collective."""
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", "-1")
    if (index := getattr(args, "device_rank", int(local_rank))) >= 0:
        get_accelerator().set_device(index)


def _only_splits_sequences(mpu: Any) -> bool:
    """DeepSpeed tells Ulysses' mpu from those that split the model in the same way."""
    return mpu is None or hasattr(mpu, "initialize_sequence_parallel")


def expert_group(layer: Any) -> Any:
    """Return the ranks that have a `MoE` layer's experts between them."""
    return layer.deepspeed_moe.ep_group


def avoid_compiling() -> None:
    """On CPU, DeepSpeed would build a shared-memory all-reduce, which takes a compiler and over a minute."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class EngineSeams(DeepSpeedEngine):
    """Maps the private steps of DeepSpeed's engine to methods that `LowRankEngine` implements."""

    quantizer = None
    """Before 0.20, the step asks for this and for a `compression_scheduler`."""
    is_collected = False
    _manual_backward_expected: bool

    @property
    def config_dict(self) -> dict[str, Any]:
        return self._config._param_dict

    @property
    def is_before_manual_boundary(self) -> bool:
        """Whether the script has said, with `set_gradient_accumulation_boundary`, that more micro-batches follow."""
        return self._is_gradient_accumulation_boundary is not None and not self._is_gradient_accumulation_boundary

    def __del__(self) -> None:
        """In older releases, destroying an engine whose setup was refused would fail, after the error that matters."""
        self.is_collected = True
        if "checkpoint_engine" in vars(self):
            super().__del__()

    def _is_supported_optimizer(self, optimizer_name: str) -> bool:
        return True

    def _broadcast_model(self) -> None:
        """The layout compares checksums, and broadcasts only what differs."""

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: list[Any]) -> None:
        self.optimizer = self.basic_optimizer = self.set_up_optimizer(client_optimizer, model_parameters)
        # Stock stage 0 would unscale with a GradScaler that sees no gradient. The optimizer's scaler stands in.
        self.torch_autocast_z0_gradscaler = None
        if hasattr(self, "_configure_compression_scheduler"):
            self.compression_scheduler = self._configure_compression_scheduler()

    def _backward_prologue(self) -> None:
        """As with ZeRO's optimizers, a script may call `loss.backward()`, and one loss may reach several engines."""
        self._support_torch_style_backward = True
        super()._backward_prologue()
        if not self._running_engine_backward:
            self.check_scaling(self._manual_backward_expected)
            self._manual_backward_expected = False
            after_this_backward(self._backward_epilogue)

    def _take_model_step(self, lr_kwargs: Any) -> None:
        self.before_step()
        super()._take_model_step(lr_kwargs)
        self._global_grad_norm = self.optimizer.stats.grad_norm
        self.after_step()

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        self.before_step()
        with self.optimizer.shared_weights():
            return super()._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)

    def make_loss_scaler(self) -> Any:
        if self.fp16_enabled():
            return CreateLossScaler(
                torch.half, self.loss_scale(), self.dynamic_loss_scale(), self.dynamic_loss_scale_args()
            )
        if self.torch_autocast_enabled() and self.torch_autocast_dtype() == torch.half:
            torch_defaults = {"init_scale": 2.0**16, "scale_window": 2000, "min_scale": 1, "delayed_shift": 1}
            return CreateLossScaler(torch.half, 0, True, torch_defaults | {"consecutive_hysteresis": False})
        return None

    def make_parameter_coordinator(self, group: Group) -> Any:
        """ZeRO-3 without its optimizer: the hooks that gather and release partitioned weights."""
        return DeepSpeedZeRoOffload(
            self.module,
            timers=NoopTimer(),
            ds_config=self.config,
            overlap_comm=self.zero_overlap_comm(),
            prefetch_bucket_size=self.zero_prefetch_bucket_size(),
            max_reuse_distance=self.zero_max_reuse_distance(),
            max_live_parameters=self.zero_max_live_parameters(),
            param_persistence_threshold=self.zero_param_persistence_threshold(),
            model_persistence_threshold=self.zero_model_persistence_threshold(),
            dp_process_group=group,
            offload_param_config=self.zero_offload_param(),
            zero_module_granularity_threshold=self.zero_module_granularity_threshold(),
        )

    def model_file_content(self, exclude_frozen_parameters: bool) -> dict[str, Any]:
        """What stock DeepSpeed and zero_to_fp32.py expect in the model's file, less the optimizer's part."""
        return {
            "module": self.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters),
            "buffer_names": self._get_buffer_names(),
            "shared_params": self._get_shared_params(),
            "dp_world_size": self.seq_dp_world_size,
            "mp_world_size": 1,
            "ds_version": deepspeed.__version__,
        }

    def data_state(self) -> dict[str, Any]:
        """Return the objects that have a place in the data, by their keys in stock's checkpoints."""
        has_sampler = self.training_dataloader is not None and self.curriculum_learning_enabled()
        sampler = {"data_sampler": self.training_dataloader.data_sampler} if has_sampler else {}
        return sampler | ({"random_ltd": self.random_ltd_scheduler} if self.random_ltd_enabled() else {})

    def copy_recovery_scripts(self, folder: str) -> None:
        self._copy_recovery_script(folder)


def gather_after_current_stream(coordinator: Any) -> None:
    """ZeRO-3 gathers weights on a stream of its own, which would not wait for the step to write them."""
    stream = coordinator._DeepSpeedZeRoOffload__allgather_stream
    if stream is not None:
        stream.wait_stream(get_accelerator().current_stream())


def release_leftovers(coordinator: Any) -> None:
    """Release the gathered weights after a backward pass. In older releases, the step alone does that."""
    if hasattr(coordinator, "release_backward_leftovers"):
        coordinator.release_backward_leftovers()


def around_gathered_parameters(
    starting: Callable[[list[Tensor], int], int], finishing: Callable[[list[Tensor], int], None], patches: Patches
) -> None:
    """For each `GatheredParameters` with a `modifier_rank`. `starting` gives the rank that DeepSpeed is told."""

    class Edit(deepspeed.zero.GatheredParameters):
        def __exit__(self, *exception: Any) -> None:
            super().__exit__(*exception)
            if self.enabled:
                finishing(*self.lowrank_edit)

    @patches.around(deepspeed.zero.GatheredParameters, "__init__")
    def initialize(stock: Any, self: Any, params: Any, modifier_rank: Any = None, *args: Any, **kwargs: Any) -> None:
        if modifier_rank is not None and isinstance(params, Iterable):
            params = [params] if isinstance(params, Tensor) else list(params)
            self.__class__, self.lowrank_edit = Edit, (params, modifier_rank)
            modifier_rank = starting(params, modifier_rank)
        stock(self, params, modifier_rank, *args, **kwargs)


class _Answers:
    """It stands for one of ZeRO's objects or functions on a parameter. A pickle of the parameter has None there."""

    def __init__(self, default: Callable[..., Any], **methods: Callable[..., Any]) -> None:
        self.default, self.methods = default, methods

    def __call__(self, *arguments: Any) -> Any:
        return self.default(*arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return self.methods.get(method, self.default)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def answer_safe_functions(
    param: Any, get_gradient: Callable[[], Any], set_gradient: Callable[[Tensor], None], refuse: Any, patches: Patches
) -> None:
    """Give a parameter what ZeRO gives it for DeepSpeed's `safe_get_*` and `safe_set_*`.

    Below stage 3, those that get weights or moments give None for what is not there.
    """
    if is_partitioned(param):
        get, put = lambda param: get_gradient(), lambda value, param: set_gradient(value)
        attributes = {"_z3_optimizer": _Answers(refuse, get_fp32_grad_for_param=get, set_fp32_grad_for_param=put)}
    else:
        nothing = _Answers(lambda *arguments: None)
        attributes = {"_hp_mapping": _Answers(refuse), "_hp_grad": nothing}
        attributes |= {"get_full_hp_grad": _Answers(get_gradient), "set_full_hp_grad": _Answers(set_gradient)}
        attributes |= {"get_full_hp_param": nothing, "set_full_hp_param": _Answers(refuse)}
    for name, value in attributes.items():
        patches.replace(param, name, value)


def allowing_own_classes() -> AbstractContextManager[None]:
    """For reading stock DeepSpeed's files with `weights_only`. Its data sampler saves NumPy's arrays and numbers."""
    of_numpy: list[Any] = [np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.int64(0).__reduce__()[0]]
    of_numpy += [type(np.dtype(kind)) for kind in ("uint16", "uint32", "int32", "int64", "uint64", "float64")]
    return torch.serialization.safe_globals([ZeroStageEnum, LossScaler, DynamicLossScaler, fragment_address, *of_numpy])


@contextmanager
def loading_weights_only() -> Iterator[None]:
    """DeepSpeed's own readers would unpickle anything."""
    flags = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with allowing_own_classes(), mock.patch.dict(os.environ, flags):
        yield


def stock_stage_3_weights(folder: Path) -> dict[str, Any]:
    """Each is put together when `contiguous` is called."""
    with loading_weights_only():
        return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder.parent), folder.name, lazy_mode=True)


def is_partitioned(param: Tensor) -> bool:
    return hasattr(param, "ds_id")


def full_shape(param: Any) -> tuple[int, ...]:
    return tuple(param.ds_shape if is_partitioned(param) else param.shape)


def partition(param: Any) -> Tensor:
    return param.ds_tensor.detach()


def partition_group_of(param: Any) -> Any:
    return param.ds_process_group


def held_length(param: Any) -> int:
    """Return the length of this rank's partition, without its padding."""
    return even_share(param.ds_numel, param.ds_process_group.size(), param.ds_process_group.rank()).length


def partition_over(model: nn.Module, group: Any, config: dict[str, Any]) -> None:
    """Partition every parameter over `group`, one at a time, whether or not zero.Init has done so over another."""
    zero = {**config["zero_optimization"], "zero_hpz_partition_size": 1}
    # zero.Init checks the batch's size too, and would not know of ranks that share a sequence.
    config = config | {"train_batch_size": None, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    first: Any = None
    for param in model.parameters():
        if is_partitioned(param):
            if param.ds_process_group is group and param.ds_zero_param_process_group is None:  # type: ignore[attr-defined]
                continue
            param.all_gather()  # type: ignore[attr-defined]
            for name in [name for name in vars(param) if name.startswith("ds_") or name == "item"]:
                delattr(param, name)
        if first is None:
            first = param
            deepspeed.zero.Init(
                nn.ParameterList([param]),
                group,
                config_dict_or_path=config | {"zero_optimization": zero},
                dtype=param.dtype,
            )
        else:
            first.convert_to_zero_parameters(param_list=[param])


def on_gather(model: nn.Module, count: Callable[[int], None], patches: Patches) -> None:
    def counting(gather: Callable[..., Any], params: Any, *args: Any, **kwargs: Any) -> Any:
        missing = [param for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE]
        count(sum(param.ds_numel * param.element_size() for param in missing))
        return gather(params, *args, **kwargs)

    for param in model.parameters():
        patches.around(param, "all_gather_coalesced")(counting)
