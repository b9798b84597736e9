"""A resume takes the newest checkpoint, ours or another trainer's, or says why it cannot."""

import json
import os
import time

import pytest
import torch
from checks import assert_same, counting, mlp, run_program, train
from helpers import shardkeep
from safetensors.torch import save_file

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def write(path, value, **counters):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"w": counting(3) + value, **counters}, path)


def resumed(root, start_over=False, **options):
    """The step, the name and the value of what a resume takes."""
    state = {"w": torch.zeros(3)}
    result = sk.Checkpointer(root, start_over=start_over).resume(state, **options)
    return result.step, result.path and os.path.relpath(result.path, root), state["w"][0].item()


def save_steps(root, *steps, **options):
    with sk.Checkpointer(root, **options) as run:
        for step in steps:
            run.save({"w": counting(3) + step}, step)


def test_a_path_is_resolved_when_it_is_given(tmp_path, monkeypatch):
    save_steps(tmp_path / "other/runs/a", 1, 2)
    monkeypatch.chdir(tmp_path)
    with sk.Checkpointer("runs/a", keep_last=1, trace_file="trace.json") as run:
        pending = sk.async_save({"w": counting(1 << 22)}, "plain")
        monkeypatch.chdir(tmp_path / "other")
        run.save({"w": counting(3)}, 3)
    assert pending.result().path == str(tmp_path / "plain")
    assert [info.step for info in sk.list_checkpoints(tmp_path / "runs/a")] == [3]
    assert [info.step for info in sk.list_checkpoints("runs/a")] == [1, 2]
    assert os.listdir() == ["runs"]


def test_a_job_that_has_not_resumed_is_refused_unless_it_starts_over(path):
    save_steps(path, 90_000, 100_000)
    with pytest.raises(sk.ExistsError, match="start_over"):
        save_steps(path, 10, 20, keep_last=2)
    save_steps(path, 10, 20, 30, keep_last=2, start_over=True)
    assert [info.step for info in sk.list_checkpoints(path)] == [90_000, 100_000, 20, 30]
    assert resumed(path)[0] == 30


@pytest.mark.parametrize(
    ("before", "left"),
    [
        ("pass", [400, 800, 2000]),
        ("sk.load(state, root)", [2000]),
        ("sk.load(state, min(Path(root).glob('step-*')))", [800, 2000]),
    ],
)
def test_a_new_process_replaces_only_what_it_has_loaded(path, tmp_path, before, left):
    save_steps(path, 400, 800)
    program = f"""
        from pathlib import Path
        root, state = sys.argv[1], {{"w": torch.zeros(3)}}
        {before}
        for step in 800, 1000, 2000:
            with sk.Checkpointer(root, keep_last=1) as run:
                run.save(state, step)
        """
    run_program(tmp_path, program, path)
    assert sk.Checkpointer(path).steps() == left


def test_a_job_whose_resume_failed_replaces_nothing(path):
    save_steps(path, 400)
    with sk.Checkpointer(path, keep_last=1) as run:
        with pytest.raises(sk.MismatchError):
            run.resume(state := {"v": counting(2)})
        run.save(state, 1000)
    assert run.steps() == [400, 1000]


def test_two_checkpointers_of_one_job_may_share_a_folder(path):
    state = {"w": counting(3)}
    with sk.Checkpointer(path, keep_last=1) as often, sk.Checkpointer(path) as seldom:
        for run in often, seldom:
            run.resume(state)
        for step in range(10, 60, 10):
            for run in [often, seldom][: 2 if step % 20 == 0 else 1]:
                run.save(state, step).result()
    assert resumed(path)[0] == 50


def test_starting_over_keeps_the_old_exports(path):
    options = {"export_every": 10, "export_rules": {"format": "safetensors"}}
    save_steps(path, 10, 20, **options)
    with sk.Checkpointer(path, start_over=True, **options) as run:
        run.save({"w": counting(3)}, 10)
    assert sk.read(path / "export-000000010.safetensors")["w"][0] == 10
    assert sk.read(path / "export-000000010-2.safetensors")["w"][0] == 0


def test_the_same_holds_beside_another_trainers_run(path):
    write(path / "step_500.pt", 500, step=500)
    with pytest.raises(sk.ExistsError, match="step 500"):
        save_steps(path, 10)
    save_steps(path, 10, start_over=True)
    assert resumed(path)[0] == 10


@pytest.mark.parametrize(
    ("files", "newest"),
    [
        ({"epoch_1.pt": 100, "step_5000.pt": 5000}, "step_5000.pt"),
        ({"epoch_9.pt": 9000, "step_5000.pt": 5000}, "epoch_9.pt"),
        ({"epoch=2-step=300.ckpt": 300, "last.ckpt": 400}, "last.ckpt"),
        ({"epoch=3-step=400.ckpt": 400, "last.ckpt": 300}, "epoch=3-step=400.ckpt"),
        ({"epoch=3-step=400.ckpt": 400, "last.ckpt": 400}, "epoch=3-step=400.ckpt"),
        ({"step=400-val_loss=0.12.ckpt": 400, "step=90.ckpt": 90}, "step=400-val_loss=0.12.ckpt"),
        ({"ckpt.pt": 700, "best.pt": 300}, "ckpt.pt"),
        ({"step_100.pt": 100, "step_200.bin": 200}, "step_200.bin"),
        ({"model_0004999.pth": 4999, "model_final.pth": 6000}, "model_final.pth"),
        ({"checkpoint.pth.tar": 70}, "checkpoint.pth.tar"),
        ({"latest.pth": 100, "iter_200.pth": 200}, "iter_200.pth"),
    ],
)
def test_the_saved_counter_orders_a_run(path, files, newest):
    for name, step in files.items():
        write(path / name, step, global_step=step)
    assert resumed(path) == (files[newest], newest, files[newest])
    assert sk.read(path)["global_step"] == files[newest]
    listed = json.loads(shardkeep("ls", path, "--json").stdout)
    assert (listed[-1]["name"], listed[-1]["format"]) == (newest, "torch")
    assert [one["step"] for one in listed] == sorted(files.values())


def adam_at(steps):
    return {"state": {0: {"step": torch.tensor(float(steps))}}, "param_groups": [{"lr": 0.1}]}


@pytest.mark.parametrize(
    ("files", "newest"),
    [
        # Gradient accumulation.
        (
            {
                "iter_2000.pth": {"optimizer": adam_at(500)},
                "latest.pth": {"optimizer": adam_at(625)},
            },
            "latest.pth",
        ),
        (
            {"epoch_2_step_900.pt": {"epoch": 2}, "epoch_3_step_100.pt": {"epoch": 3}},
            "epoch_3_step_100.pt",
        ),
        ({"iter_100.pt": {"steps": 5000}, "iter_200.pt": {"steps": 5000}}, "iter_200.pt"),
        (
            {"step_200.pt": {}, "samples_step_300.pt": {}, "eval_step_250/preds.pt": {}},
            "step_200.pt",
        ),
        (
            {"last.pth.tar": {"epoch": 9}, "checkpoint-9.pth.tar": {"epoch": 9}},
            "checkpoint-9.pth.tar",
        ),
    ],
)
def test_the_habits_of_common_scripts(path, files, newest):
    for name, counters in files.items():
        write(path / name, 1, **counters)
    result = sk.Checkpointer(path).resume({"w": torch.zeros(3)})
    assert (result.path, result.report.warnings) == (str(path / newest), [])


def test_the_best_checkpoint_does_not_hide_one_without_counters(path):
    write(path / "best.pt", 1, epoch=2)
    write(path / "checkpoint.pt", 2)
    with pytest.warns(sk.CheckpointWarning, match="neither a step nor an epoch"):
        assert resumed(path) == (0, "checkpoint.pt", 2)


def test_another_runs_file_is_not_taken_for_this_ones(path):
    write(path / "teacher.pt", 1, step=90_000)
    with pytest.raises(sk.MismatchError, match=r"teacher\.pt"):
        resumed(path)
    assert resumed(path, initial=path / "teacher.pt", initial_step=False) == (0, "teacher.pt", 1)
    save_steps(path, 100, start_over=True)
    assert resumed(path)[0] == 100
    write(path / "nan_dump_step90001.pt", 2, step=90_001)
    with pytest.raises(sk.MismatchError, match=r"in doubt.*nan_dump"):
        resumed(path)


def test_a_second_job_wins_a_tie_and_strangers_do_not(path):
    write(path / "epoch=3-step=400.ckpt", 1, global_step=400)
    write(path / "epoch=3-step=400-v1.ckpt", 2, global_step=400)
    assert resumed(path) == (400, "epoch=3-step=400-v1.ckpt", 2)
    write(path / "other-step=400-v1.ckpt", 3, global_step=400)
    with pytest.raises(sk.MismatchError, match=r"in doubt.*other-step.*3-step=400-v1"):
        resumed(path)
    assert "in doubt" in shardkeep("ls", path).stderr


def test_files_that_share_no_measure_are_in_doubt(path):
    write(path / "epoch_1.pt", 1)
    write(path / "step_5000.pt", 2)
    with pytest.raises(sk.MismatchError, match=r"'epoch_1\.pt' \(epoch 1\).*\(step 5000\)"):
        resumed(path)
    assert resumed(path, step=5000) == (5000, "step_5000.pt", 2)


def test_a_later_experiment_that_is_not_as_far_is_in_doubt(path):
    for version, step in enumerate([12, 4]):
        write(path / f"lightning_logs/version_{version}/checkpoints/last.ckpt", step, step=step)
    with pytest.raises(sk.MismatchError, match="in doubt"):
        resumed(path)


@pytest.mark.parametrize("name", ["step_20.pt", "last.ckpt", "model.pt"])
def test_a_newest_file_that_is_cut_short_is_an_error(path, name):
    write(path / "step_10.pt", 10)
    write(path / name, 20)
    os.truncate(path / name, 200)
    with pytest.raises(sk.CorruptError, match=rf"{name}.*step_10\.pt"):
        resumed(path)
    assert resumed(path, step=10) == (10, "step_10.pt", 10)


@pytest.mark.parametrize("contents", [b"", b"PK", bytes(1000)], ids=["empty", "cut", "zeros"])
@pytest.mark.parametrize(
    "name", ["step_20.bin", "step_20.pkl", "step_20.tar", "step_20", "last.bin"]
)
def test_a_newest_file_of_no_known_format_is_damaged_if_its_name_fits(path, name, contents):
    older = "step_10" + (path / name).suffix
    path.mkdir()
    with (path / older).open("wb") as file:
        torch.save({"w": counting(3) + 10}, file)
    (path / name).write_bytes(contents)
    with pytest.raises(sk.CorruptError, match=rf"{name}.*{older}"):
        resumed(path)
    assert resumed(path, step=10) == (10, older, 10)


@pytest.mark.parametrize("name", ["last.bin", "checkpoint.pkl", "checkpoint_last.tar"])
def test_a_lone_checkpoint_that_is_empty_is_no_fresh_start(path, name):
    path.mkdir()
    (path / name).touch()
    with pytest.raises(sk.CorruptError, match=name):
        resumed(path)


def test_other_files_of_no_known_format_are_no_checkpoints(path):
    write(path / "step_10.bin", 10)
    for name in (
        "tokens_step_20.bin",
        "step_20.pkl",
        "last_batch.bin",
        "last_step.bin",
        "step_20_done",
    ):
        (path / name).write_bytes(b"data")
    assert resumed(path) == (10, "step_10.bin", 10)


def test_an_older_file_that_is_cut_short_is_not(path):
    write(path / "step_10.pt", 10)
    write(path / "step_20.pt", 20)
    os.truncate(path / "step_10.pt", 200)
    assert resumed(path)[0] == 20


def test_a_pointer_that_was_left_behind_is_in_doubt(path):
    write(path / "iter_2.pt", 2)
    write(path / "iter_3.pt", 3)
    (path / "latest_checkpoint.txt").write_text("iter_2.pt")
    with pytest.warns(sk.CheckpointWarning, match=r"iter_3\.pt' is passed over"):
        assert resumed(path)[0] == 2
    os.utime(path / "latest_checkpoint.txt", (1e9, 1e9))
    with pytest.raises(sk.MismatchError, match="does not name the one that is furthest on"):
        resumed(path)


def test_ours_and_theirs_are_weighed_together(path):
    save_steps(path, 10)
    write(path / "step_15.pt", 15)
    assert resumed(path)[0] == 10, "weights alone are an export"
    write(path / "step_20.pt", 20, step=20)
    os.utime(path / "step_20.pt", (1e9, 1e9))
    with pytest.raises(sk.MismatchError, match="in doubt"):
        resumed(path)
    os.utime(path / "step_20.pt", (time.time() + 1,) * 2)
    assert resumed(path) == (20, "step_20.pt", 20)
    assert sk.read(path)["step"] == 20

    with sk.Checkpointer(path) as run:
        run.resume(state := {"w": torch.zeros(3)}, step=10)
        run.save(state, 11)
    assert resumed(path)[0] == 11


def trainer_checkpoint(folder, step):
    """In the layout of the transformers Trainer. tests/trainers has the real one write them."""
    model = mlp(step)
    train(model, optimizer := torch.optim.AdamW(model.parameters()))
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    state = {"global_step": step, "epoch": 1.5, "log": [{"loss": float("inf"), "note": "NaN"}]}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return model, optimizer, state


def test_what_is_reported_is_what_is_loaded(path):
    model, optimizer, _ = trainer_checkpoint(path / "checkpoint-1000", 1000)
    save_file(mlp(1).state_dict(), path / "model.safetensors")
    new = mlp(2)
    state = {"model": new, "optim": torch.optim.AdamW(new.parameters())}
    result = sk.Checkpointer(path).resume(state)
    assert (result.step, result.epoch, result.path) == (1000, 1, str(path / "checkpoint-1000"))
    assert_same(new.state_dict(), model.state_dict())
    assert_same(state["optim"].state_dict()["state"], optimizer.state_dict()["state"])


def test_a_folder_without_a_number_may_be_the_newest(path):
    trainer_checkpoint(path / "checkpoint-1000", 1000)
    trainer_checkpoint(path / "last-checkpoint", 1500)
    assert sk.Checkpointer(path).resume({"model": mlp()}).step == 1500


def test_every_part_is_read_converted_and_verified_or_named(path, tmp_path):
    model, optimizer, counters = trainer_checkpoint(path, 5)
    write(path / "teacher/model.pt", 0)
    with pytest.warns(sk.CheckpointWarning, match="'teacher' is left out"):
        sk.convert(path, tmp_path / "native")
    tree = sk.read(tmp_path / "native")
    assert tree["trainer_state"] == counters
    assert_same(tree["optimizer"]["state"], optimizer.state_dict()["state"])
    report = sk.convert(path, tmp_path / "weights.safetensors")
    assert "'optimizer', 'trainer_state'" in report.warnings[-1]
    assert_same(sk.read(tmp_path / "weights.safetensors"), dict(model.state_dict()))

    os.truncate(path / "optimizer.pt", 500)
    assert "optimizer.pt" in sk.verify(path).damage[0]
    for call in sk.read, lambda path: sk.convert(path, tmp_path / "half"):
        with pytest.raises(sk.CorruptError, match=r"optimizer\.pt"):
            call(path)
    for source in path, tmp_path / "native":
        sk.load(new := mlp(0), source)
        assert_same(new.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("files", "pointer"),
    [
        (["step100/weights.pt"], ("latest", "step100")),
        (["step100/weights.pt"], None),
        (["tag/weights.pt"], ("latest", "tag")),
        (
            ["iter_0001000/mp_rank_00/model_optim_rng.pt"],
            ("latest_checkpointed_iteration.txt", "1000"),
        ),
        (["weights.pt"], None),
        (["checkpoint-500/optimizer.bin", "checkpoint-500/random_states_0.pkl"], None),
        (["project/a1b2/checkpoints/x.ckpt"], None),
        (["step-5/__0_0.distcp"], None),
    ],
)
def test_what_looks_like_checkpoints_is_no_fresh_start(path, tmp_path, files, pointer):
    for name in files:
        write(path / name, 1)
    if pointer:
        (path / pointer[0]).write_text(pointer[1])
    write(tmp_path / "pretrained.pt", 2)
    for options in {}, {"initial": tmp_path / "pretrained.pt"}:
        with pytest.raises((sk.UnsupportedError, sk.MismatchError), match=files[0].split("/")[0]):
            resumed(path, **options)
    if not files[0].endswith(".distcp"):
        assert resumed(path, initial=path / files[0])[2] == 1
    assert resumed(path, start_over=True) == (0, None, 0)


def test_logs_data_and_a_base_model_are_no_checkpoints(path):
    write(path / "data/tokens.pt", 1)
    (path / "samples/epoch_3").mkdir(parents=True)
    (path / "train.log").write_text("started")
    (path / "latest.log").symlink_to("train.log")
    save_file({"w": counting(3)}, path / "model.safetensors")
    assert resumed(path) == (0, None, 0)


def test_from_run_may_be_a_file(path, tmp_path):
    write(tmp_path / "x.ckpt", 4, global_step=40)
    assert resumed(path, from_run=tmp_path / "x.ckpt") == (40, "../x.ckpt", 4)


@pytest.mark.parametrize("state", [{"v": torch.zeros(3)}, {"w": torch.zeros(4)}])
def test_a_load_that_loads_nothing_is_an_error(path, state):
    save_steps(path, 1)
    with pytest.raises(sk.MismatchError, match="nothing would be loaded"):
        sk.Checkpointer(path).resume(state, strict=False)
    with pytest.raises(sk.MismatchError, match="nothing would be loaded"):
        sk.load(state, path, strict=False)


def test_a_value_that_nothing_asked_for_is_no_match(path):
    sk.save({"model": torch.nn.Linear(2, 2), "step": 100}, path)
    with pytest.raises(sk.MismatchError, match="nothing would be loaded"):
        sk.load(torch.nn.Linear(2, 2), path, strict=False)
