import contextlib
import gc
import os
import shutil
import signal
import tempfile

import jax
import pytest

# The suite's time is mostly compilation. The kill-and-resume test runs without this.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # this compiles three times as fast, and was then removed
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def set_everywhere(name, value):
    """For every thread of this process, and for the workers and other processes that it starts."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


set_everywhere("jax_numpy_dtype_promotion", "strict")
set_everywhere("jax_numpy_rank_promotion", "raise")
set_everywhere("jax_traceback_in_locations_limit", 0)  # lowering is faster without them


def pytest_configure(config):
    """One cache for the run. A program that is read from it still counts as a compilation."""
    config.addinivalue_line("filterwarnings", "error::jaxtrain.TrainingWarning")
    set_everywhere("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.mkdtemp(prefix="jaxtrain-programs-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        set_everywhere("jax_compilation_cache_dir", folder)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    slow = {"package", "hosts", "resume", "check", "contract", "devices", "large", "report", "fit"}
    slow.add("bucket")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in slow)


def pytest_collection_finish():
    """Tracing makes millions of objects, and each full collection would walk all the modules'."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@contextlib.contextmanager
def changed(name, value):
    before = getattr(jax.config, name)
    set_everywhere(name, value)
    yield
    set_everywhere(name, before)


@pytest.fixture
def x64():
    with changed("jax_enable_x64", True):
        yield


@pytest.fixture
def standard_dtypes():
    """For a test of code that is not ours and mixes dtypes, as ``optax.adam`` does."""
    with changed("jax_numpy_dtype_promotion", "standard"):
        yield


@pytest.fixture
def standard_ranks():
    """For a test of code that is not ours and broadcasts arrays of different rank."""
    with changed("jax_numpy_rank_promotion", "allow"):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def donating(monkeypatch):
    """Treat every state as a large one."""
    monkeypatch.setattr("jaxtrain.driver.stepping.training._DONATED_BYTES", 0)
