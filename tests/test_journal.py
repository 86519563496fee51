"""Format 2 of the journal: merging, following, thinning, and what it survives."""

import errno
import os
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from support.cluster import Cluster
from support.fuzz import damaged, fuzz

from whyidle import journal
from whyidle.analysis.machine.gpu_health import active_stretch, measure_health
from whyidle.analysis.machine.readings import host_readings, readings_of
from whyidle.analysis.series import count_of, during, mean_of
from whyidle.analysis.serving.metrics import measure_scrapes
from whyidle.cli import main
from whyidle.errors import UnreadableError
from whyidle.journal import framing, readings, writer
from whyidle.pipeline import report_on
from whyidle.readers.run import stored, tables
from whyidle.readers.run.blocks import read_journal
from whyidle.readers.run.launchers import launcher_of, read_launcher
from whyidle.readers.run.tail import Tail

START_S = 1_800_000_000


@pytest.fixture(autouse=True)
def merges_often(monkeypatch):
    monkeypatch.setattr(writer, "UNMERGED_BYTES", 500)
    monkeypatch.setattr(writer, "MERGE_BYTES", 2000)
    monkeypatch.setattr(stored, "IN_MEMORY_BYTES", 1000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "1.journal"


def flush(number):
    """Three marks and a note."""
    cells = [cell for row in range(3 * number, 3 * number + 3) for cell in (row * 1001, 1, -row, 7)]
    return journal.note("loss", index=number) + journal.table(journal.MARKS, 1, 3 * number, cells)


def flushes_in(contents):
    """Return how many there are, having checked that each is there once, and in order."""
    numbers = [note["index"] for note in contents.all("loss")]
    assert numbers == list(range(len(numbers)))
    assert not contents.damaged
    rows = tables.decode(contents._tables[1, journal.MARKS], journal.MARKS)[0]
    assert rows.T.tolist() == [[row * 1001, 1, -row, 7] for row in range(3 * len(numbers))]
    return len(numbers)


@pytest.mark.parametrize("kind", journal.COLUMNS)
def test_any_rows_survive_a_merge(path, kind, monkeypatch):
    monkeypatch.setattr("whyidle.journal.merging.MAX_ROWS", 128)
    rng = np.random.default_rng(kind)
    shape = (300, journal.COLUMNS[kind])
    rows = rng.integers(-(2**62), 2**62, shape) >> rng.integers(0, 64, shape)
    rows[128:256] = 0
    out = journal.Writer(str(path))
    for at in range(0, 300, 150):
        out.append(journal.table(kind, 1, at, rows[at : at + 150].ravel().tolist()))
    out.close()
    bodies = read_journal(path)._tables[1, kind]
    assert (rows == tables.decode(bodies, kind)[0].T).all()
    assert (rows[:, :1] == tables.decode(bodies, kind, columns=1)[0].T).all()
    assert tables.extent(bodies[-1]) == (278, 22, tuple(rows[278, :2]), tuple(rows[-1, :2]))


def test_readers_see_each_flush_at_once_and_one_file_is_left(path):
    out, tails = journal.Writer(str(path)), {1: Tail(1e9), 7: Tail(1e9), 30: Tail(1e9)}
    for number in range(90):
        out.append(flush(number))
        assert flushes_in(read_journal(path)) == number + 1
        for every, tail in tails.items():
            if number % every == 0:
                list(tail.catch_up(path))
                assert flushes_in(tail) == number + 1
    out.close()
    for tail in tails.values():
        list(tail.catch_up(path, chunk_bytes=100))
        assert flushes_in(tail) == 90
    assert os.listdir(path.parent) == [path.name]
    assert len(read_journal(path)._tables[1, journal.MARKS]) < 12


def test_a_kill_before_any_system_call_loses_only_the_flush_under_way(path, monkeypatch):
    out, done, tail = journal.Writer(str(path)), [], Tail(1e9)
    out.append(flush(0))
    counts = []

    def after_a_look(call):
        def wrapped(*arguments):
            list(tail.catch_up(path))
            counts.extend(flushes_in(each) - len(done) for each in (read_journal(path), tail))
            return call(*arguments)

        return wrapped

    write = os.write

    def write_to_the_journal_in_parts(fd, data):
        return write(fd, data[:100] if os.path.samestat(os.fstat(fd), path.stat()) else data)

    for number in range(1, 40):
        if number == 5:  # By now, blocks go to the recent file.
            monkeypatch.setattr(os, "write", after_a_look(write_to_the_journal_in_parts))
            monkeypatch.setattr(os, "ftruncate", after_a_look(os.ftruncate))
            monkeypatch.setattr(os, "unlink", after_a_look(os.unlink))
        out.append(flush(number))
        done.append(number)
    out.close()
    monkeypatch.undo()
    assert set(counts) == {1, 2}


def test_a_disk_that_fills_up_and_is_freed_loses_nothing(path, monkeypatch):
    out, write, rng = journal.Writer(str(path)), os.write, random.Random(0)

    def write_if_there_is_room(fd, data):
        if rng.random() < 0.5 or 40 < number < 80:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[: rng.randint(1, 2 * len(data))])

    with monkeypatch.context() as patches:
        patches.setattr(os, "write", write_if_there_is_room)
        for number in range(120):
            try:
                out.append(flush(number))
            except OSError:
                assert out.is_behind and not read_journal(path).damaged
    out.append(b"")
    assert flushes_in(read_journal(path)) == 120


def test_a_recent_file_that_a_sync_left_behind_hides_nothing(path):
    out, tail = journal.Writer(str(path)), Tail(1e9)
    for number in range(10):
        out.append(flush(number))
    tail.read_all(path)
    recent = path.with_suffix(writer.RECENT_SUFFIX)
    copied_earlier = recent.read_bytes()
    for number in range(10, 60):
        out.append(flush(number))
    out.append(journal.note("exit", unix_s=1))
    out.finish()
    out.append(flush(60))
    recent.write_bytes(copied_earlier)
    tail.read_all(path)
    for contents in (read_journal(path), tail):
        assert flushes_in(contents) == 61 and contents.last("exit")


@pytest.mark.parametrize("moved_at", [1, 20], ids=["before the recent file", "after"])
def test_a_run_folder_that_is_moved_loses_nothing(tmp_path, moved_at):
    (tmp_path / "old").mkdir()
    out, path = journal.Writer(str(tmp_path / "old/1.journal")), tmp_path / "new/1.journal"
    for number in range(40):
        if number == moved_at:
            (tmp_path / "old").rename(path.parent)
        out.append(flush(number))
    assert flushes_in(read_journal(path)) == 40
    out.append(journal.note("exit"))
    out.finish()
    out.append(flush(40))
    assert flushes_in(read_journal(path)) == 41


def test_a_job_with_no_descriptor_to_spare_is_still_recorded(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    out = journal.Writer(str(path))
    with monkeypatch.context() as patches:
        patches.setattr(os, "open", refuse)
        patches.setattr(os, "dup", refuse)
        for number in range(10):
            out.append(flush(number))
    assert flushes_in(read_journal(path)) == 10
    out.append(flush(10))
    assert flushes_in(read_journal(path)) == 11


def test_whoever_may_read_the_journal_may_read_its_recent_file(path):
    umask = os.umask(0o022)
    try:
        out = journal.Writer(str(path))
        os.umask(0o077)
        out.append(b"".join(map(flush, range(5))))
    finally:
        os.umask(umask)
    assert path.with_suffix(writer.RECENT_SUFFIX).stat().st_mode == path.stat().st_mode


def test_a_journal_shows_that_its_process_lives_between_merges(path, monkeypatch):
    monkeypatch.setattr(writer, "PUBLISH_EVERY_S", 0)
    out = journal.Writer(str(path))
    out.append(b"".join(map(flush, range(5))))
    os.utime(path, (0, 0))
    out.append(flush(5))
    assert path.stat().st_mtime > 0


def test_damage_to_the_last_table_is_no_torn_tail(path):
    out = journal.Writer(str(path))
    out.append(b"".join(map(flush, range(5))) + journal.note("exit"))
    out.close()
    data = bytearray(path.read_bytes())
    data[-len(journal.note("exit")) - 1] ^= 1
    path.write_bytes(data)
    contents = read_journal(path)
    assert contents.damaged and not contents._tables


def launchers(tmp_path, monkeypatch, seconds):
    """Return a launcher's readings as they were taken, and thinned from its first minute on."""
    monkeypatch.setattr(writer, "MERGE_BYTES", 200_000)
    monkeypatch.setattr(readings, "WHOLE_FOR_S", 60)
    paths = [tmp_path / "whole.journal", tmp_path / "thinned.journal"]
    writers = [journal.Writer(str(path), unix_s=START_S) for path in paths]
    writers[0].direct_bytes = 1 << 30
    for data in map(journal.notes, seconds):
        for each in writers:
            each.append(data)
    live = read_launcher(paths[1])
    for each in writers:
        each.close()
    return *map(read_launcher, paths), live


def test_thinned_readings_give_the_same_figures(tmp_path, monkeypatch):
    rng = random.Random(0)

    def second(at_s):
        is_busy = 180 <= at_s < 1320 and at_s % 11 < 8
        is_hot = is_busy and at_s > 600 and rng.random() < 0.6
        stamp = {"unix_s": START_S + at_s, "period_s": 1.0}
        gpu = {
            "index": 0,
            "util_pct": rng.randint(60, 100) * is_busy,
            "memory_used_bytes": rng.randint(1 << 30, 1 << 31),
            "power_w": rng.uniform(60, 90) + 400 * is_busy,
            "sm_clock_mhz": 1980 - is_hot * rng.randint(100, 900),
            "clock_reasons": 0x20 * is_hot,
            "temperature_c": 60 + 25 * is_hot,
            "energy_j": 400.0 * at_s,
        }
        host = {"cpu_pct": rng.uniform(0, 100), "ram_used_bytes": rng.randint(1, 1 << 40)}
        card = [("gpu_card", {"index": 0, "uuid": "GPU-0", "title": "H100"})] * (not at_s)
        return [*card, ("gpu", stamp | gpu), ("host", stamp | host)]

    whole, thinned, live = launchers(tmp_path, monkeypatch, map(second, range(1500)))

    def figures(launcher):
        (gpu,) = launcher.gpus
        health = measure_health(gpu, active_stretch(gpu.series))
        found = {
            **readings_of(gpu, True, None),
            **{f"host {name}": value for name, value in host_readings(launcher.host, None).items()},
            **{name: vars(health)[name] for name in ("idle_share", "busy_share", "swings")},
            **vars(health.throttle),
        }
        return {name: value for name, value in found.items() if isinstance(value, int | float)}

    assert figures(whole)["swings"] > 100 and figures(whole)["share"] > 0.2
    assert figures(thinned) == pytest.approx(figures(whole), rel=0.01)
    for launcher in (thinned, live):
        series = launcher.gpus[0].series
        assert count_of(series) == 1500
        assert series.unix_s[-300:].tolist() == [START_S + at_s for at_s in range(1200, 1500)]
    assert len(thinned.gpus[0].series.unix_s) < 520


def test_a_short_stall_gets_its_own_readings_and_not_those_of_its_minute(tmp_path, monkeypatch):
    def second(at_s):
        stamp = {"unix_s": START_S + at_s, "period_s": 1.0}
        is_stalled = 200 <= at_s < 220
        gpu = {"index": 0, "util_pct": 90, "sm_clock_mhz": 600 if is_stalled else 1980}
        host = {"swap_in_bytes_per_s": 5e7 * is_stalled, "io_wait_pct": 80 * (300 <= at_s < 350)}
        card = [("gpu_card", {"index": 0, "uuid": "GPU-0", "title": "H100"})] * (not at_s)
        return [*card, ("gpu", stamp | gpu), ("host", stamp | host)]

    _, thinned, _ = launchers(tmp_path, monkeypatch, map(second, range(800)))
    gpu, host, stall = thinned.gpus[0].series, thinned.host, (START_S + 199.5, START_S + 219.5)
    assert mean_of(gpu, "sm_clock_mhz", during(gpu, stall)) == 600
    assert mean_of(host, "swap_in_bytes_per_s", during(host, stall)) == 5e7
    after_the_io = during(host, (START_S + 355, START_S + 480))
    assert mean_of(host, "io_wait_pct", after_the_io) == 0


def test_thinned_scrapes_give_the_same_figures(tmp_path, monkeypatch):
    rng, tokens = random.Random(0), [0]

    def second(at_s):
        running = (at_s % 170 < 100) * rng.randint(8, 15)
        tokens.append(tokens[-1] + 50 * running)
        values = {"running": running, "generated_tokens": tokens[-1], "kv_cache": rng.random()}
        return [
            ("scrape", {"server": "vLLM", "model": "m", "unix_s": START_S + at_s, "values": values})
        ]

    whole, thinned, _ = launchers(tmp_path, monkeypatch, map(second, range(1500)))
    assert len(thinned.scrapes) < 520
    before, after = (measure_scrapes(each.scrapes).serving for each in (whole, thinned))
    for name in ("idle_share", "generated_tokens", "output_tokens_per_s", "kv_cache_pct"):
        assert after[name] == pytest.approx(before[name])
    assert after["concurrency"] == pytest.approx(before["concurrency"], rel=0.1)


def test_a_live_view_keeps_a_value_that_stands_still_through_merges(path):
    out, tail = journal.Writer(str(path), unix_s=START_S), Tail(span_s=20)
    for at_s in range(0, 1000, 5):
        values = {"generated_tokens": at_s} | ({} if at_s else {"running": 4})
        out.append(
            journal.note("scrape", server="", model="", unix_s=START_S + at_s, values=values)
        )
        list(tail.catch_up(path))
        scrapes = launcher_of(tail, 0).scrapes
        assert scrapes[-1].values == {"generated_tokens": at_s, "running": 4}
        assert len(scrapes) == min(at_s // 5 + 1, 5)


def with_a_valid_checksum(data, rng):
    """Damage the head or the compressed part of one block, as no disk would."""
    bodies = framing.blocks(data).bodies
    at = rng.choice([at for at, body in enumerate(bodies) if body[0] > framing.FETCHES])
    body = bytearray(bodies[at])
    if rng.random() < 0.3:
        body = body[: rng.randrange(1, len(body))]
    else:
        body[rng.choice((0, rng.randrange(1, 17) % len(body)))] = rng.choice(
            (0, 7, 0x12, 0x24, 0xFF)
        )
    bodies[at] = bytes(body)
    return b"".join(map(framing.frame, bodies))


@pytest.mark.parametrize("name", ["0.journal", "0.recent", "launcher-node0.journal"])
@pytest.mark.parametrize("damage", [damaged, with_a_valid_checksum])
def test_a_damaged_journal_gives_a_report_or_one_line(tmp_path, monkeypatch, name, damage):
    monkeypatch.setattr(writer, "MERGE_BYTES", 5000)
    if name.endswith(".recent"):
        monkeypatch.setattr(journal.Writer, "close", lambda self: None)
    Cluster(1, 42).write(lambda node: tmp_path)
    fuzz(tmp_path / journal.FOLDER / name, 5, damage, source=tmp_path)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("exit", {"unix_s": 1.0, "returncode": "1"}), ("gap", {"id": "other", "what": "", "why": 5})],
)
def test_a_field_of_the_wrong_type_gives_one_line(tmp_path, monkeypatch, capsys, name, fields):
    monkeypatch.delenv("WHYIDLE_DEBUG")
    Cluster(1, 42).write(lambda node: tmp_path)
    with (tmp_path / journal.FOLDER / "launcher-node0.journal").open("ab") as file:
        file.write(journal.note(name, **fields))
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "input is damaged, or this is a bug" in line


def bombs():
    deflater = zlib.compressobj(9, wbits=-15)
    zeros = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    zeros *= 1000
    merged = framing.MARKS | framing.MERGED
    bodies = {
        "format 1": framing.TABLE.pack(framing.MARKS, 1, 0) + b"\x78\x9c" + zeros,
        "table": framing.MERGED_TABLE.pack(merged, 1, 0, 9, 0, 0, 0, 0) + b"\xff" * 4 + zeros,
        "rows": framing.MERGED_TABLE.pack(merged, 1, 0, 2**32 - 1, 0, 0, 0, 0) + bytes(9),
        "notes": framing.NOTES.pack(framing.MERGED_NOTES, 1, 0, 6) + b"joined" + zeros,
        "nesting": b'\1{"note":"joined","rank":' + b"[" * 100_000,
    }
    return {name: framing.frame(body) for name, body in bodies.items()} | {
        "lost marks": journal.table(journal.MARKS, 1, 2**40, [0] * 4),
        "lengths": (b"\xf7WHY" + struct.pack("<II", 300_000, 0)) * 60_000,
    }


@pytest.mark.parametrize(("name", "block"), bombs().items(), ids=bombs())
def test_a_bomb_is_refused_or_skipped_in_little_memory(tmp_path, name, block):
    Cluster(1, 5).write(lambda node: tmp_path)
    (tmp_path / journal.FOLDER / "1.journal").write_bytes(journal.note("header", version=2) + block)
    tracemalloc.start()
    try:
        if name in ("rows", "lengths"):
            assert "1.journal is damaged" in str(report_on(tmp_path)["not_measured"])
        else:
            with pytest.raises(UnreadableError, match="whyidle did not write"):
                report_on(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20  # The bombs hold 1,000 MiB.
    finally:
        tracemalloc.stop()
