"""The table of engines. To add one, add a row here and a module in `bench/worker/engines/`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bench.schema.case import MODEL_WORKLOADS


@dataclass(frozen=True)
class EngineSpec:
    label: str
    module: str  # in bench.worker.engines
    color: str | None = None  # in plots; tinygrad has one for each kind of kernels
    peer_package: str | None = None  # a peer's optional package; with hyphens, it names the extra
    variable_prefixes: tuple[str, ...] = ()  # of the environment variables that change its speed
    worker_variables: Mapping[str, str] = field(default_factory=dict)
    skip_reasons: Mapping[str, str] = field(default_factory=dict)  # by unsupported dtype or device
    fixed_device: str | None = None  # overrides --device
    has_fused_attention: bool = False  # for every shape and dtype, so it never stores the scores
    workloads: tuple[str, ...] = MODEL_WORKLOADS  # of a peer
    has_int8: bool = False
    # By `quantize`, for a peer that rounds more than the dtype asks for.
    tolerances: Mapping[str, float] = field(default_factory=dict)


_BLAS_PREFIXES = ("OPENBLAS_", "GOTO_", "BLIS_", "MKL_", "OMP_", "GOMP_", "KMP_")
_CUDA_PREFIXES = ("CUBLAS", "CUDNN_", "NVIDIA_TF32_")
_TORCH_PREFIXES = (*_BLAS_PREFIXES, *_CUDA_PREFIXES, "TORCH", "PYTORCH_", "ATEN_", "ONEDNN_", "DNNL_")

ENGINES = {
    "tinygrad": EngineSpec("tinygrad", "tinygrad_engine", has_int8=True),
    "numpy": EngineSpec(
        "NumPy",
        "numpy_engine",
        "#000000",
        variable_prefixes=(*_BLAS_PREFIXES, "NPY_"),
        skip_reasons={
            dtype: f"NumPy's BLAS has no {dtype.upper()}; the fp32 row is the baseline"
            for dtype in ("fp16", "bf16")
        },
        fixed_device="cpu",
    ),
    "torch": EngineSpec(
        "PyTorch", "torch_engine", "#D55E00", "torch", _TORCH_PREFIXES, has_fused_attention=True
    ),
    "torch-compile": EngineSpec(
        "torch.compile", "torch_engine", "#CC79A7", "torch", _TORCH_PREFIXES, has_fused_attention=True
    ),
    "jax": EngineSpec(
        "JAX",
        "jax_engine",
        "#56B4E9",
        "jax",
        (*_CUDA_PREFIXES, "XLA_", "JAX_"),
        # It allocates on its own threads, whose arenas release memory despite `keep_freed_memory`.
        worker_variables={"MALLOC_ARENA_MAX": "1"},
        skip_reasons={
            "metal": "jax runs only on cpu and cuda; on metal, use --engine torch or torch-compile"
        },
    ),
    "llama.cpp": EngineSpec(
        "llama.cpp",
        "llama_cpp_engine",
        "#8C6D31",
        "llama_cpp",
        ("LLAMA_", "GGML_", "OMP_", "GOMP_"),
        skip_reasons=dict.fromkeys(
            ("bf16", "cuda", "metal"), "llama.cpp runs here in fp32 and fp16, on the cpu"
        ),
        workloads=("decode", "prefill"),
        has_int8=True,
        tolerances={"": 2e-2, "int8": 0.1},  # its KV cache is FP16, and Q8_0 rounds activations to 8 bits
    ),
    "ctranslate2": EngineSpec(
        "CTranslate2",
        "ctranslate2_engine",
        "#7F7F7F",
        "ctranslate2",
        ("CT2_", "ONEDNN_", "DNNL_", *_BLAS_PREFIXES),
        skip_reasons=dict.fromkeys(
            ("fp16", "bf16", "cuda", "metal"), "CTranslate2 runs here in fp32, on the cpu"
        ),
        workloads=("decode", "prefill"),
        has_int8=True,
        tolerances={"int8": 0.3},  # it rounds weights and activations to 8 bits, with one scale for each row
    ),
}
PEER_PACKAGES = {name: spec.peer_package for name, spec in ENGINES.items() if spec.peer_package}
