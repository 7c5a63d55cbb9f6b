import json
import threading

import numpy as np
import pytest

import tensorquay as tq
from tensorquay import errors, runtime
from tensorquay.runtime import Context, Executor, Operation, ParallelDevice

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
MINE = "/job:localhost/replica:0/task:0/device:MINE:0"


class Boxes(runtime.CustomDevice):
    """Keeps each array in a list, and knows only the operations that NumPy has by name."""

    def __init__(self):
        self.calls, self.deleted = [], 0

    def copy_in(self, array):
        return [array]

    def copy_out(self, value):
        return value[0]

    def execute(self, call, inputs):
        self.calls.append(call.op)
        if call.attrs:
            raise errors.UnimplementedError(f"no {call.op} here")
        return [getattr(np, call.op)(*(box[0] for box in inputs))]

    def delete(self):
        self.deleted += 1

    def layout(self, value):
        return [8] * value[0].ndim


@pytest.fixture
def context():
    with Context() as context:
        yield context


@pytest.fixture
def boxes(context):
    runtime.register_device(MINE, device := Boxes())
    return device


def test_a_closed_context_releases_what_it_owns_and_its_tensors_say_so():
    device = Boxes()
    with Context() as context:
        assert Context.current() is context
        context.register_device(MINE, device)
        queue, x = context.create_queue("work", 2), runtime.tensor(1.0)
        assert context.queue("work") is queue
        with pytest.raises(errors.NotFoundError):
            context.queue("other")
    context.close()
    assert (device.deleted, list(queue), Context.current().devices()[0]) == (1, [], CPU)
    for use in (x.numpy, lambda: x + 1, context.devices, lambda: context.queue("work")):
        with pytest.raises(errors.ClosedError, match="context is closed"):
            use()


def test_a_partial_name_stays_partial_until_placement_picks_a_device(context, boxes):
    assert context.devices()[:2] == [CPU, MINE]
    operation = Operation("negative", device="mine").add_input(1.0)
    assert operation.device == "/device:MINE:*"
    assert operation.execute().device == operation.device == MINE
    with pytest.raises(errors.NotFoundError, match="no device matches /device:CPU:3"):
        runtime.tensor(1, device="CPU:3")
    with pytest.raises(errors.InvalidArgumentError, match="not a device name"):
        operation.set_device("/job:a b")


def test_an_operation_goes_to_a_custom_device_if_any_input_is_there(context, boxes):
    there = runtime.tensor([1.0, 2.0], device="MINE")
    result = runtime.tensor([1.0, 1.0]) + there * 2
    assert (result.device, result.tolist(), boxes.calls) == (MINE, [3, 5], ["multiply", "add"])
    assert result.to("CPU").device == CPU
    with context.device("MINE"):
        assert runtime.tensor(1).device == MINE
    context.register_device(MINE.replace("MINE:0", "MINE:1"), Boxes())
    with pytest.raises(errors.InvalidArgumentError, match="on both"):
        there + there.to("MINE:1")


def test_a_traced_function_on_a_custom_device_works_or_fails_clearly(boxes):
    x = runtime.tensor([1.0, 2.0], device="MINE")
    result = runtime.function(lambda x: x * x + 1)(x)
    assert (result.device, result.tolist()) == (MINE, [2, 5])
    with pytest.raises(errors.UnimplementedError, match="no sum here"):
        runtime.function(lambda x: x.sum())(x)
    with pytest.raises(errors.UnimplementedError, match="inside a traced function"):
        runtime.function(lambda x: x.to("MINE"))(np.ones(2))


@pytest.mark.parametrize(
    ("name", "changes", "kind", "message", "deleted"),
    [
        ("MINE:0", {}, errors.InvalidArgumentError, "must give job", 1),
        (CPU, {}, errors.AlreadyExistsError, "taken", 1),
        (MINE, {"execute": None}, errors.FailedPreconditionError, "member 'execute'", 1),
        (MINE, {"abi_version": 1}, errors.FailedPreconditionError, "ABI", 1),
        (MINE, {"struct_size": 44}, errors.FailedPreconditionError, "inside the member", 1),
        (MINE, {"struct_size": 32}, errors.FailedPreconditionError, "member 'delete'", 0),
        (MINE, {"struct_size": 0}, errors.FailedPreconditionError, "size 0", 0),
    ],
)
def test_a_refused_device_is_still_deleted(context, name, changes, kind, message, deleted):
    device = type("Changed", (Boxes,), changes)()
    with pytest.raises(kind, match=message):
        context.register_device(name, device)
    assert (device.deleted, MINE in context.devices()) == (deleted, False)


@pytest.mark.parametrize(("size", "dimensions"), [(40, (3, 2)), (48, (8, 8)), (800, (8, 8))])
def test_members_past_the_struct_size_are_never_called(context, size, dimensions):
    context.register_device(MINE, type("Sized", (Boxes,), {"struct_size": size})())
    assert runtime.tensor(np.ones((2, 3)), device="MINE").debug_info() == (MINE, dimensions)


def test_an_installed_device_starts_on_first_use(context, tmp_path, monkeypatch):
    (tmp_path / "boxes-1.dist-info").mkdir()
    (tmp_path / "boxes-1.dist-info/METADATA").write_text("Name: boxes\nVersion: 1\n")
    entry = "[tensorquay.devices]\nmine = builtins:Boxes\n"
    (tmp_path / "boxes-1.dist-info/entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.Boxes", Boxes, raising=False)
    assert MINE in context.devices()
    assert (-runtime.tensor(2, device="mine")).device == MINE


def test_shape_and_dtype_never_wait_and_debug_info_does():
    gate = threading.Event()
    with Context(asynchronous=True) as context:
        context.executor.submit(gate.wait)
        x = runtime.function(lambda x: x + 1)(np.ones((2, 3), "f4")).T
        seen = x.shape, x.dtype, "pending" in repr(x)
        gate.set()
        assert seen == ((3, 2), np.float32, True)
        assert x.debug_info().dimensions == (3, 2)
        assert x.T.debug_info().dimensions == (3, 2)


def test_each_thread_picks_its_own_executor(context):
    with Executor() as mine, Executor() as other_thread:
        context.executor = mine
        assert not other_thread.submit(lambda: context.executor).result().asynchronous
        assert context.executor is mine


def test_discarded_operations_raise_the_original_cause(mem_root):
    gate = threading.Event()
    with Context(asynchronous=True) as context:
        context.executor.submit(gate.wait)
        x = runtime.tensor(2)
        failed, unrelated = x**-1, x + 1
        gate.set()
        for use in (failed.numpy, unrelated.numpy, lambda: x + 2):
            with pytest.raises(errors.InvalidArgumentError, match="power failed"):
                use()
        context.executor.clear_error()
        tq.save(f"{mem_root}/pending", {"x": x + 2})
    assert tq.load(f"{mem_root}/pending")["x"] == 4


def test_closing_a_context_raises_an_error_that_nobody_saw():
    with pytest.raises(errors.InvalidArgumentError, match="power"), Context(asynchronous=True):
        runtime.tensor(2) ** -1


def test_a_parallel_device_runs_each_operation_on_each_component(boxes):
    device = ParallelDevice(["CPU", "MINE"])
    x = device.pack([[1.0, 2.0], [3.0, 4.0]])
    with runtime.GradientTape() as tape:
        tape.watch(x)
        y = x * x + 1
    first, second = device.unpack(y)
    assert (y.device, first.device, second.device) == (device.name, CPU, MINE)
    assert (first.tolist(), second.tolist()) == ([2, 5], [10, 17])
    assert [grad.tolist() for grad in device.unpack(tape.gradient(y, x))] == [[2, 4], [6, 8]]
    with pytest.raises(errors.FailedPreconditionError, match="unpack"):
        y.numpy()


def test_shards_may_be_uneven(context):
    device = ParallelDevice(["CPU", "CPU"])
    x = device.pack([np.ones((3, 2)), np.ones((5, 2))])
    assert (x.shape, (x * 2).shape, (x * 2).sum(0).shape) == ((None, 2), (None, 2), (2,))
    assert [part.tolist() for part in device.unpack((x * 2).sum(0))] == [[6, 6], [10, 10]]
    with pytest.raises(errors.InvalidArgumentError, match="differ in shape"):
        x[0]


def test_known_shapes_let_a_parallel_operation_return_before_it_runs():
    gate = threading.Event()
    with Context(asynchronous=True) as context:
        device = ParallelDevice(["CPU", "CPU"])
        x = device.pack([[1.0], [2.0]])
        context.executor.submit(gate.wait)
        y = x + x
        seen = y.shape, "pending" in repr(y)
        gate.set()
        assert seen == ((1,), True)
        assert [part.item() for part in device.unpack(y)] == [2, 4]


def test_devices_started_with_one_step_id_meet_and_fail_together(context):
    left, right = ParallelDevice(["CPU", "CPU"]), ParallelDevice(["CPU", "CPU"])
    right.start_execute(lambda lane: lane.receive(lane.index), step_id=7)
    with pytest.raises(errors.FailedPreconditionError, match="not been joined"):
        right.start_execute("negative", [1.0])
    left.start_execute(lambda lane, x: lane.send(lane.index, x), left.pack([1, 2]), step_id=7)
    sent, received = ParallelDevice.join_all([left, right])
    assert (sent, [part.item() for part in right.unpack(received)]) == (None, [1, 2])
    right.start_execute(lambda lane: lane.receive("never"), step_id=8)
    left.start_execute("power", [2, left.pack([1, -1])], step_id=8)
    with pytest.raises(errors.InvalidArgumentError, match="power failed"):
        ParallelDevice.join_all([right, left])


def test_a_lane_runs_in_the_devices_context_and_under_the_callers_options(boxes, mem_root):
    def operation(lane):
        places[lane.index] = (made := runtime.tensor(1.0) + 1).device
        return made

    device, places = ParallelDevice(["CPU", "MINE"]), {}
    with runtime.run_options(trace=f"{mem_root}/trace.json"):
        device.start_execute(operation)
        with Executor() as elsewhere:
            assert elsewhere.submit(device.join).result().device == device.name
    assert places == {0: CPU, 1: MINE}
    with tq.open(f"{mem_root}/trace.json") as file:
        assert [event["name"] for event in json.load(file)["traceEvents"]].count("add") == 2


def test_closing_a_context_stops_lanes_that_were_never_joined_before_their_devices_go():
    def operation(lane):
        started.wait()
        try:
            lane.receive("never", timeout=30)
        except errors.CancelledError:
            deleted_by_then.append(component.deleted)

    started, deleted_by_then = threading.Barrier(2), []
    with Context():
        runtime.register_device(MINE, component := Boxes())
        device = ParallelDevice(["MINE"])
        device.start_execute(operation)
        started.wait()
    assert (deleted_by_then, component.deleted) == ([0], 1)
    with pytest.raises(errors.ClosedError):
        device.start_execute(operation)


def test_a_device_outlives_the_operations_on_an_executor_that_a_thread_chose():
    class Ordered(Boxes):
        def delete(self):
            self.calls.append("delete")

    with Executor() as mine:
        with Context() as context:
            context.register_device(MINE, device := Ordered())
            context.executor = mine
            mine.submit(list, context.create_queue("gate"))  # until the context starts to close
            x = runtime.tensor(1.0, device="MINE")
            for _ in range(300):
                x = -x
        assert mine.submit(int, "3").result() == 3
    assert device.calls == ["negative"] * 300 + ["delete"]
