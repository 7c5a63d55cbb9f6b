import gc
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tensorquay import errors, runtime
from tensorquay.runtime import GradientTape, ops


@pytest.mark.parametrize(("dtype", "expected"), [("bfloat16", 6), ("float32", 6), ("int32", None)])
def test_only_watched_floating_tensors_are_followed(dtype, expected):
    x, unwatched = runtime.tensor(3, dtype), runtime.tensor(1.0, "float32")
    with GradientTape() as tape:
        tape.watch(x)
        y = x * x * unwatched
    dx, none = tape.gradient(y, [x, unwatched])
    assert (dx and dx.item(), none) == (expected, None)
    assert dx is None or dx.dtype == x.dtype


def test_sources_may_be_nested_and_unconnected_ones_give_none():
    sources = {"used": runtime.tensor(2.0), "others": [runtime.tensor(1.0), runtime.tensor(5.0)]}
    with GradientTape() as tape:
        tape.watch(sources)
        y = sources["used"] * ops.stop_gradient(sources["others"][1])
    grads = tape.gradient(y, sources)
    assert (grads["used"].item(), grads["others"]) == (5, [None, None])


def test_a_target_may_feed_another_and_each_may_be_seeded():
    x = runtime.tensor([1.0, 2.0])
    with GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = x * 3
        z = (y * y).sum()
    assert tape.gradient([y, z], x).tolist() == [3 + 18, 3 + 36]
    assert tape.gradient([z, y], x, [0.5, [10, 0]]).tolist() == [9 + 30, 18]
    assert tape.gradient({"a": [z, y]}, x, {"a": [None, 0]}).tolist() == [18, 36]
    assert tape.gradient(z, y).tolist() == [6, 12]
    with pytest.raises(errors.InvalidArgumentError, match="does not fit"):
        tape.gradient(y, x, np.ones(3))


def test_a_tape_is_used_once_unless_persistent():
    x = runtime.tensor(1.0)
    with GradientTape() as tape:
        tape.watch(x)
    assert tape.gradient(x, x).item() == 1
    with pytest.raises(errors.FailedPreconditionError, match="persistent"):
        tape.gradient(x, x)


def test_the_backward_pass_runs_only_what_leads_to_a_target_and_frees_as_it_goes():
    class Counting(runtime.CustomDevice):
        copy_in = copy_out = staticmethod(np.array)
        delete = staticmethod(lambda: None)

        def execute(self, call, inputs):
            calls.append((call.op, sum(each() is not None for each in results)))
            return getattr(np, call.op)(*inputs)

    calls, results = [], []
    with runtime.Context() as context:
        context.register_device("/job:a/replica:0/task:0/device:COUNTING:0", Counting())
        y = x = runtime.tensor(0.1, device="COUNTING")
        with GradientTape() as tape:
            tape.watch(x)
            ops.sin(x)
            for _ in range(4):
                results.append(weakref.ref(y := ops.exp(y)))
        calls.clear()
        tape.gradient(y, x)
    assert calls == [("multiply", alive) for alive in (4, 4, 3, 2)]


@pytest.mark.parametrize("wrap", [lambda fn: fn, runtime.function])
def test_tapes_nest_and_see_through_traced_functions(wrap):
    x, closed_over = runtime.tensor(2.0), runtime.tensor(5.0)
    cube = wrap(lambda x: x**3 * (closed_over * 2))
    cube(x)
    with GradientTape() as outer:
        outer.watch([x, closed_over])
        with GradientTape() as inner:
            inner.watch(x)
            y = cube(x)
        slope = inner.gradient(y, x)
    assert slope.item() == 120
    assert [grad.item() for grad in outer.gradient(slope, [x, closed_over])] == [120, 24]


def test_a_tape_works_inside_a_traced_function():
    @runtime.function
    def slope(x):
        with GradientTape() as tape:
            tape.watch(x)
            y = (x * x).sum()
        return tape.gradient(y, x)

    assert [slope(np.array([x])).item() for x in (1.0, 4.0)] == [2, 8]


def test_a_watched_stored_tensor_is_read_once(mem_root):
    tq.save(mem_root, {"w": np.array([1.0, 2.0])})
    with tq.open_tensors(mem_root) as f, GradientTape() as tape:
        tape.watch(w := f["w"])
        y = runtime.function(lambda: (w * w).sum())()
    assert (w - tape.gradient(y, w)).tolist() == [-1, -2]


def test_fitted_merge_weights_beat_the_plain_mean(mem_root):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/fit_merge_weights.py"))
    plain, fitted = example["main"](mem_root)
    assert fitted < 0.5 * plain


@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_gradients_pass_through_lists_of_tensors(engine):
    @runtime.function(engine=engine)
    def loss(x):
        return (runtime.tensor([[x[0], 1.0], (x[1], x[0])], "float32") * [x[1], 1]).sum()

    x = runtime.tensor([2.0, 3.0])
    with GradientTape() as tape:
        tape.watch(x)
        y = loss(x)  # x0 * x1 + 1 + x1 * x1 + x0
    assert (y.item(), tape.gradient(y, x).tolist()) == (18, [4, 8])


def test_a_stored_tensor_is_one_tensor_however_often_it_is_looked_up(mem_root):
    tq.save(f"{mem_root}/w.safetensors", {"w": np.array([1.0, 2.0])})
    with tq.open_tensors(f"{mem_root}/w.safetensors") as f:
        with GradientTape() as tape:
            tape.watch(f)
            loss = (f["w"] * f["w"]).sum()
        assert tape.gradient(loss, f)["w"].tolist() == [2, 4]
        assert "stored" in repr(f["w"])  # the checkpoint does not keep what the tape loaded


def test_a_training_step_leaves_no_tensor_for_the_cycle_collector(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    square = runtime.function(lambda x: x * x)
    x = runtime.tensor(3.0)
    with GradientTape() as tape:
        tape.watch([x])
        y = square(x)
    alive = [weakref.ref(each) for each in (x, y, *tape.gradient(y, [x]), square(y))]
    del x, y
    assert [ref() for ref in alive] == [None] * 4


def test_a_gradient_over_uneven_shards_says_what_to_do_instead():
    with runtime.Context():
        shards = runtime.ParallelDevice(["CPU", "CPU"]).pack([np.ones(3), np.ones(5)])
        with GradientTape() as tape:
            tape.watch(shards)
            total = shards.sum()
        with pytest.raises(errors.InvalidArgumentError, match="start_execute"):
            tape.gradient(total, shards)
