"""The helpers that train.py calls."""

from nanogqa.conversion.pooling import Pool
from nanogqa.training.attention_kernel import select_attention_kernel
from nanogqa.training.convert import convert
from nanogqa.training.data import load_dataset
from nanogqa.training.distillation import build_teacher
from nanogqa.training.distributed import DistributedContext, StopRequest
from nanogqa.training.estimate import log_estimates
from nanogqa.training.generated_data import generate_dataset
from nanogqa.training.graphed_step import GraphedStep
from nanogqa.training.init_from import resolve_init_from
from nanogqa.training.model_setup import build_model, enable_chunked_loss
from nanogqa.training.openmp_contention import limit_openmp_spinning
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.training.plan import plan_run
from nanogqa.training.progress import ProgressBar, log_run_summary
from nanogqa.training.report import report_distillation_on_exit
from nanogqa.training.run_directory import RunDirectory
from nanogqa.training.validation import check_finite, evaluate_loss
from nanogqa.utils.compiler import get_compile_backend
from nanogqa.utils.cpu_training import use_cpu_training_kernels

__all__ = [
    "DistributedContext",
    "GraphedStep",
    "MuonAdamW",
    "Pool",
    "ProgressBar",
    "RunDirectory",
    "StopRequest",
    "build_model",
    "build_teacher",
    "check_finite",
    "convert",
    "enable_chunked_loss",
    "evaluate_loss",
    "generate_dataset",
    "get_compile_backend",
    "limit_openmp_spinning",
    "load_dataset",
    "log_estimates",
    "log_run_summary",
    "plan_run",
    "report_distillation_on_exit",
    "resolve_init_from",
    "select_attention_kernel",
    "use_cpu_training_kernels",
]
