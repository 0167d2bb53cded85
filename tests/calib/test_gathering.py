import io
import json
import logging
import os
import signal
import tracemalloc
import zipfile
from functools import partial

import numpy as np
import onnx
import pytest
from builders import build, gaussian, saved

import calib
from calib import DataError, DataOptions, InputSpec, StatsCache, open_dataset, run_shards
from quant.errors import InputError
from quant.graph.sessions import Sessions

WEIGHT = gaussian(0, 16, 24)
TENSORS = {"x": None, "y": -1}
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
gather = partial(calib.gather, sessions=Sessions())


def dense(folder, batch="n"):
    text = f"(float[{batch},16] x) => (float[{batch},24] y) {{y = MatMul(x, w)}}"
    return saved(build(text, w=WEIGHT), folder / "model.onnx")


def rows(count, batch="n", seed=1, **options):
    inputs = [InputSpec("x", np.dtype("f"), (batch, 16))]
    return open_dataset(gaussian(seed, count, 16), inputs, DataOptions(**options))


def same(ours, theirs):
    return list(ours) == list(theirs) and all(
        np.array_equal(value, vars(theirs[name])[field])
        for name in ours
        for field, value in vars(ours[name]).items()
    )


def test_samples_that_run_side_by_side_give_the_same_statistics(tmp_path):
    alone = gather(dense(tmp_path), TENSORS, rows(150))
    assert same(alone, gather(dense(tmp_path), TENSORS, rows(150), side_by_side=3))


def test_statistics_describe_the_outputs_at_any_batch_size(tmp_path):
    stats = gather(dense(tmp_path), TENSORS, rows(150))
    assert stats["y"].maximum == pytest.approx((gaussian(1, 150, 16) @ WEIGHT).max(0), rel=1e-5)
    assert stats["x"].count == 150 * 16
    assert same(stats, gather(dense(tmp_path), TENSORS, rows(150, batch_size=7)))


def test_padding_rows_do_not_count(tmp_path):
    stats = gather(dense(tmp_path, 4), TENSORS, list(rows(6, batch=4)))
    assert stats["y"].count == 6
    assert stats["y"].mean == pytest.approx((gaussian(1, 6, 16) @ WEIGHT).mean(0), abs=1e-5)


def test_an_empty_cache_input_has_no_values(tmp_path):
    text = "(float[n,t,4] past, float[n,1,4] x) => (float[n,u,4] y) {y = Concat<axis=1>(past, x)}"
    inputs = [InputSpec("past", np.dtype("f"), ("n", "t", 4)), InputSpec("x", np.dtype("f"), ("n", 1, 4))]
    dataset = open_dataset([(np.zeros((1, 0, 4)), np.ones((1, 1, 4)))] * 70, inputs)
    stats = gather(saved(build(text), tmp_path / "model.onnx"), {"past": -1, "y": -1}, dataset)
    assert (stats["past"].count, stats["y"].count) == (0, 70)
    assert stats["past"].maximum.tolist() == [0] * 4 and stats["past"].points()[2].size == 0


@pytest.mark.parametrize(("axis", "channels"), [(-1, 4), (0, 1), (1, 1), (None, 1)])
@pytest.mark.parametrize("first_run", [1, 64])  # the rank changes within a shard, or between two
def test_a_tensor_whose_rank_varies_keeps_only_its_last_axis(tmp_path, axis, channels, first_run):
    model = saved(build("(float[n,t,4] x) => (float[] y) {y = Squeeze(x)}"), tmp_path / "model.onnx")
    samples = [np.ones((4, 4, 4))] * first_run + [np.full((4, 1, 4), -2.0)]
    dataset = open_dataset(samples, [InputSpec("x", np.dtype("f"), ("n", "t", 4))])
    stats = gather(model, {"y": axis}, dataset)["y"]
    assert (stats.channels, stats.minimum.min()) == (channels, -2)
    assert stats.count * channels == sum(sample.size for sample in samples)


def test_nan_is_left_out_of_the_range_and_reported_like_infinity(tmp_path):
    values = gaussian(1, 5, 16)
    values[0, 3] = np.nan
    dataset = open_dataset(values, [InputSpec("x", np.dtype("f"), ("n", 16), takes_nan=True)])
    stats = gather(dense(tmp_path), {"x": -1}, dataset)["x"]
    assert stats.has_infinity and np.array_equal(stats.maximum, np.nanmax(values, 0))
    assert stats.mean == pytest.approx(np.nanmean(values, 0), abs=1e-6)


def test_progress_counts_samples_and_ends(tmp_path):
    seen = []

    def track(items, label, total):
        for item in items:
            seen.append(item)
            yield item
        seen.append(total)

    gather(dense(tmp_path), TENSORS, rows(70), progress=track)
    assert seen == list(range(71))


def test_memory_does_not_grow_with_the_samples(tmp_path):
    def peak(count):
        dataset = rows(count)
        tracemalloc.start()
        gather(dense(tmp_path), TENSORS, dataset)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(130) * 1.2 > peak(650)


def test_a_sample_that_the_model_cannot_run_is_named(tmp_path):
    text = "(int64[n] ids) => (float[n,24] y) {y = Gather(w, ids)}"
    dataset = open_dataset([np.array([1]), np.array([99])], [InputSpec("ids", np.dtype("q"), ("n",))])
    with pytest.raises(DataError, match="sample 1: the model cannot run"):
        gather(saved(build(text, w=WEIGHT), tmp_path / "model.onnx"), {"y": -1}, dataset)


def test_a_missing_provider_is_refused_with_the_choices():
    with pytest.raises(InputError, match="CPUExecutionProvider"):
        Sessions(provider="AbacusExecutionProvider")


def test_the_cache_answers_without_the_model_and_never_when_stale(tmp_path):
    model, path = dense(tmp_path), tmp_path / "ranges.cache"
    gather(model, {"y": -1}, rows(9), cache=StatsCache(path, "one"))
    fresh = gather(model, TENSORS, rows(9), cache=StatsCache(path, "one"))
    model.unlink()
    assert same(fresh, gather(model, TENSORS, rows(9, batch_size=4), cache=StatsCache(path, "one")))
    assert list(tmp_path.iterdir()) == [path]
    for digest, tensors, dataset in [
        ("two", TENSORS, rows(9)),
        ("one", {"y": None}, rows(9)),
        ("one", TENSORS, rows(9, seed=2)),
        ("one", TENSORS, rows(9, samples=8)),
    ]:
        with pytest.raises(InputError, match="cannot load"):
            gather(model, tensors, dataset, cache=StatsCache(path, digest))


def test_a_damaged_cache_entry_is_gathered_again(tmp_path):
    model, path = dense(tmp_path), tmp_path / "ranges.cache"
    fresh = gather(model, TENSORS, rows(9), cache=StatsCache(path, "one"))
    content = bytearray(path.read_bytes())
    content[300:310] = bytes(10)
    path.write_bytes(content)
    assert same(fresh, gather(model, TENSORS, rows(9), cache=StatsCache(path, "one")))
    assert zipfile.ZipFile(path).testzip() is None


def test_any_damaged_byte_of_a_cache_is_repaired_or_refused_by_name(tmp_path):
    path, tensors = tmp_path / "ranges.cache", {"x": None}
    fresh = {"x": calib.TensorStats.of(WEIGHT[0, :2])}
    StatsCache(path, "one").save("data", tensors, fresh)
    whole = path.read_bytes()
    damaged = [whole[:at] for at in range(0, len(whole), 7)]
    for flip in (1, 4, 6, 0xFF):  # among them: the encryption flag, and deflate to bzip2 or LZMA
        damaged += [whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :] for at in range(len(whole))]
    for content in damaged:
        path.write_bytes(content)
        try:
            cache = StatsCache(path, "one")
        except DataError as error:
            assert "ranges.cache: is not a readable cache" in str(error)
            continue
        found = cache.load("data", tensors)
        assert not found or same(found, fresh)
        cache.save("other data", tensors, fresh)
        assert same(cache.load("other data", tensors), fresh)


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize(
    "spoil", [lambda a: a[..., :2], lambda a: a[None], lambda a: a.astype(str), lambda a: a * np.nan]
)
def test_a_cache_entry_of_the_wrong_shape_or_type_is_gathered_again(tmp_path, position, spoil):
    model, path = dense(tmp_path), tmp_path / "ranges.cache"
    fresh = gather(model, {"y": -1}, rows(9), cache=StatsCache(path, "one"))
    with zipfile.ZipFile(path) as archive:
        header, (key, entry) = ((name, archive.read(name)) for name in archive.namelist())
    stream = io.BytesIO(entry)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(*header)
        with archive.open(key, "w") as file:
            for at, array in enumerate(np.load(stream) for _ in range(4)):
                np.save(file, spoil(array) if at == position else array)
    assert same(fresh, gather(model, {"y": -1}, rows(9), cache=StatsCache(path, "one")))


def test_other_files_are_not_taken_for_a_cache(tmp_path):
    np.savez(tmp_path / "data.npz", x=WEIGHT)
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("range-statistics.json", json.dumps({"format_version": 2}))
    for path, cause in [
        (dense(tmp_path), "left alone"),
        (tmp_path / "data.npz", "left alone"),
        (tmp_path, "left alone"),
        (tmp_path / "newer", "format_version 2"),
        (tmp_path / "absent/cache", "cannot write"),
    ]:
        with pytest.raises(DataError, match=cause):
            StatsCache(path, "one")


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as cluster:
        yield cluster


def test_workers_get_their_own_copy_of_model_weights_and_samples(tmp_path, cluster):
    model = tmp_path / "split.onnx"
    onnx.save(
        onnx.load(dense(tmp_path)), model, save_as_external_data=True, location="w.bin", size_threshold=0
    )

    def work(shard, files):
        weight = onnx.numpy_helper.to_array(onnx.load(files[0]).graph.initializer[0])
        return files[0] == model, [(batch.names, (batch.feed["x"] @ weight).sum()) for batch in shard]

    here = list(run_shards(work, rows(70, batch_size=8), None, [model], 32))
    there = list(run_shards(work, rows(70, batch_size=8), cluster.scheduler_address, [model], 32))
    assert [result for _, result in here] == [result for _, result in there] and len(here) == 3
    assert all(original for original, _ in here) and not any(original for original, _ in there)


def test_a_workers_error_is_the_local_one(tmp_path, cluster):
    model = saved(
        build("(int64[n] ids) => (float[n,24] y) {y = Gather(w, ids)}", w=WEIGHT), tmp_path / "m.onnx"
    )
    dataset = open_dataset([np.array([99])], [InputSpec("ids", np.dtype("q"), ("n",))])
    messages = []
    for scheduler in (None, cluster.scheduler_address):
        with pytest.raises(DataError, match=r"^sample 0: the model cannot run") as caught:
            gather(model, {"y": -1}, dataset, scheduler=scheduler)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (InputError, InputError, "^too big$"),
        (MemoryError, DataError, "a worker failed: MemoryError: too big$"),
    ],
)
def test_a_refusal_keeps_its_class_and_a_crash_names_the_cluster(cluster, raised, kind, message):
    def work(shard, files):
        raise raised("too big")

    with pytest.raises(kind, match=message):
        list(run_shards(work, rows(2), cluster.scheduler_address, [], 1))


def test_the_run_ends_when_the_last_worker_dies(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("calib.cluster._RESTART_SECONDS", 1)
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **LOCAL) as lone:
        results = run_shards(lambda shard, files: len(shard), rows(20), lone.scheduler_address, [], 1)
        assert next(results) == 1
        lone.sync(lone.workers[0].close)
        with pytest.raises(DataError, match="the last worker died"):
            list(results)


def test_a_cluster_gives_the_local_statistics_though_a_worker_is_killed(tmp_path, cluster):
    model, worker = dense(tmp_path), cluster.workers[0].pid

    def kill_partway(items, label, total):
        for item in items:
            if item == 100:
                os.kill(worker, getattr(signal, "SIGKILL", signal.SIGTERM))
            yield item

    remote = gather(model, TENSORS, rows(900), scheduler=cluster.scheduler_address, progress=kill_partway)
    assert cluster.workers[0].pid != worker
    assert same(remote, gather(model, TENSORS, rows(900)))


def test_a_lost_scheduler_is_one_error_with_no_logged_traceback(caplog):
    distributed = pytest.importorskip("distributed")
    logger = logging.getLogger("distributed.client")
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **LOCAL) as lone:
        results = run_shards(lambda shard, files: len(shard), rows(20), lone.scheduler_address, [], 1)
        assert next(results) == 1
        logger.addHandler(caplog.handler)  # Dask's loggers do not propagate
        lone.close()
        with pytest.raises(DataError, match="scheduler"):
            list(results)
    logger.removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.name == logger.name and record.exc_info]
