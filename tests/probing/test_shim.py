import subprocess
import sys

from guarded_run.probing.job_environment import SHIM_FOLDER, additions, progress_file


def run(code, folder, **environ):
    environ |= additions(environ, folder) | {"GUARDED_RUN_DIR": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environ, capture_output=True, text=True, cwd=folder
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_it_leaves_no_trace_on_the_path(tmp_path):
    assert SHIM_FOLDER not in run("import sys; print(sys.path)", tmp_path)


def test_the_jobs_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs'); MARK = 7")
    assert (
        run("import sitecustomize; print(sitecustomize.MARK)", tmp_path, PYTHONPATH=str(tmp_path))
        == "theirs\n7\n"
    )


def test_lightnings_steps_are_noted_and_its_bar_still_runs(tmp_path):
    package = tmp_path / "trainers" / "callbacks" / "progress"
    package.mkdir(parents=True)
    (package / "rich_progress.py").write_text(
        "class RichProgressBar:\n"
        " def on_train_batch_end(self, trainer, module): print(module)\n"
        " def on_test_batch_end(self, trainer): pass\n"
    )
    code = """if True:
        from types import SimpleNamespace as Trainer
        from trainers.callbacks.progress.rich_progress import RichProgressBar as Bar
        Bar().on_train_batch_end(Trainer(is_global_zero=True, global_step=3, max_steps=9), "first")
        Bar().on_train_batch_end(Trainer(is_global_zero=False), module="second")
        for _ in range(50_000):
            Bar().on_test_batch_end(Trainer(is_global_zero=True))
    """
    assert run(code, tmp_path) == "first\nsecond\n"
    notes = progress_file(tmp_path).read_text().splitlines()
    assert notes[:2] == ["global_step 3/9", "eval step 1"]
    assert len(notes) < 5000
