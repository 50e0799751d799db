import pytest

from guarded_run.errors import UsageError
from guarded_run.judging.account import Account
from guarded_run.reading.rules import Rulebook
from tests.made_logs import bar, read, steps


def counted(template, values=(10, 20, 30)):
    return read("".join(template.replace("N", str(value)) + "\n" for value in values))


@pytest.mark.parametrize(
    ("template", "total", "is_global"),
    [
        ("step N", None, True),
        ("attempt 2 rank 0 step N", None, True),
        ("global_step N/40", 40, True),
        ("step:N/500 train_time:88ms step_avg:nanms", 500, True),
        ("step N | loss 2.5 | error: 0.12", None, True),
        (
            " iteration       N/     500 | consumed samples: 64 | lm loss: 2.5E+00 | loss scale: 1.0 |",
            500,
            True,
        ),
        (
            "[rank0]:[titan] 2026-04-29 00:57:43,988 - root - INFO - \x1b[31mstep: N  \x1b[32mloss: 2.5",
            None,
            True,
        ),
        ("[INFO] [timer.py:199:stop] epoch=1/micro_step=7/global_step=N, CurrSamplesPerSec=17.7", None, True),
        ('[train_inner][INFO] - {"epoch": 4, "update": 3.2, "loss": "2.5", "num_updates": "N"}', None, True),
        ("[11/18 16:45:23] d2.utils.events INFO:  eta: 1:08:31  iter: N  total_loss: 2.5", None, True),
        ("I0314 14:07:55.04 1403 logging_writer.py:48] [N] global_step=N, loss=2.5", None, True),
        ("Epoch 1 | iter N step N | loss train: 2.5, val: n/a", None, False),
        ("2021-07-03 13:53:43,549 - mmdet - INFO - Epoch [40][N/271]\tlr: 1e-05, loss: 2.5", 271, False),
        ("(main.py 296): INFO Train: [162/300][N/312]\teta 0:00:06 loss 2.5 (2.6)", 312, False),
        ("Train Epoch: 1 [N/60000 (1%)]\tLoss: 2.5", 60000, False),
        ("Epoch 3:  25%|██▌   | N/40 [00:01<00:03, 9.1it/s, v_num=0, train_loss=2.5]", 40, False),
        ("Steps:  25%|██▌   | N/40 [00:01<00:03, 9.1it/s, lr=1e-5]", 40, True),
        ("Epoch 0/9  ━━━━━━━━╸━━━━━━ N/40 0:00:01 • 0:00:02 12.3it/s v_num: 0.000", 40, False),
        ("N/469 [====>.........] - ETA: 3s - loss: 2.5\b\b\b\b", 469, False),
        ("N/469 ━━━━━━━━━━━━ 3s 8ms/step - accuracy: 0.9 - loss: 2.5", 469, False),
        ("Epoch N/50, Loss: 2.5", 50, False),
        ("[2025-01-02 10:00:00] (step=00000N) Train Loss: 2.5, Train Steps/Sec: 1.1", None, True),
        ("N 2.5000", None, False),
        ("N tensor(1.7, grad_fn=<MseLossBackward0>)", None, False),
        ("i=N loss=2.5", None, False),
        ("[1,    N] loss: 2.5", None, False),
        ("After N training steps, loss is low", None, False),
        ("Batch N/40", 40, False),
        ("[GPU0] Epoch N | Batchsize: 32 | Steps: 64", None, False),
        ("env_steps=N return=1.5", None, True),
        ("d: -3.75;gen: 1.25:  25%|██▌   | N/40 [00:01<00:03, 9.1it/s]", 40, False),
        ("cur_epoch: 1 step N loss 2.5", None, False),
        ("[E1] step N loss 2.5", None, False),
        ("[1/10] step N/40 loss 2.5", 40, False),
        ("Round 2 step N loss 2.5", None, False),
        ("第1轮 step N loss 2.5", None, False),
    ],
)
def test_a_training_counter_is_read(template, total, is_global):
    account = counted(template)
    progress, signs = account.progress, account.signs()
    assert (progress.first_step, progress.step, progress.total) == (10, 30, total)
    assert progress.is_global == is_global
    assert progress.loss == (2.5 if "2.5" in template else None)
    assert signs.has_counter and signs.steps_begun and signs.several_steps


@pytest.mark.parametrize(
    "template",
    [
        "eval step N",
        "Test: [N/1920]\tAcc@1: 0.640",
        "[11/18 16:43:15] d2.evaluation.evaluator INFO: Inference done N/3334. ETA=0:00:01",
        "Validation DataLoader 0:  25%|██▌   | N/40 [00:01<00:03, 9.1it/s]",
        "validate step: N  loss: 1.5",
    ],
)
def test_evaluation_is_progress_but_not_the_step(template):
    progress = counted(template).progress
    assert (progress.has_counter, progress.advanced_at, progress.step) == (True, 0.0, None)


@pytest.mark.parametrize(
    "template",
    [
        "Loading checkpoint shards:  25%|██▌   | N/40 [00:01<00:03, 9.1it/s]",
        "Map (num_proc=8):  25%|██▌   | N/40 [00:01<00:03, 9.1 examples/s]",
        "model.safetensors:  25%|██▌   | NM/4.0G [00:01<00:03, 91MB/s]",
        "Step N/40: Installing packages",
    ],
)
def test_a_chore_is_no_training(template):
    signs = counted(template).signs()
    assert (signs.has_counter, signs.steps_begun, signs.advanced_at) == (False, False, 0.0)


@pytest.mark.parametrize(
    "template",
    [
        "heartbeat N",
        "[heartbeat] step=N",
        "telemetry: iteration N gpu_util=100%",
        "[monitor] iter N",
        "stats iteration=N cpu=3% rss=2GB",
        "Retrying (attempt N/50)",
        "waiting for peers, round N",
        "N/64 clients joined",
        "gpu 0: memory N/8000 MiB",
        "[10/N 16:45:23] editor reconnected",
        "2027/01/N 10:00:00 up",
        "n1:7:9 [0] NCCL INFO Channel N/64 : 0 1",
        "Initializing distributed: GLOBAL_RANK: 1, MEMBER: N/64",
        "warmup_steps = N",
        "Total optimization steps = N",
        "    FOCAL_LOSS_ALPHA: 0.N",
        "17000000N 0.125",
        "reward: 1.0",
        "    return 0.N",
    ],
)
def test_other_numbers_are_no_progress(template):
    signs = counted(template).signs()
    assert (signs.has_counter, signs.advanced_at) == (False, None)


def test_hung_ranks_that_repeat_their_steps_make_no_progress():
    account = Account(Rulebook.load())
    for now in range(6):
        account.feed("out", b"rank 0 step 50\nrank 1 step 7\n", float(now))
    assert account.progress.advanced_at == 0


def test_a_loss_that_changes_is_progress_without_a_step():
    account = counted("tokens seen 5k, loss 2.N")
    assert (account.signs().steps_begun, account.progress.step, account.progress.loss) == (True, None, 2.3)


def test_a_step_in_thousands():
    assert counted("step:NK smpl:2M loss:0.02").progress.step == 30_000


def test_a_reward_that_changes_is_progress_but_no_loss():
    account = counted("frames seen 5k, mean reward 2.N")
    assert (account.signs().steps_begun, account.progress.loss) == (True, None)


@pytest.mark.parametrize(
    ("line", "is_global"),
    [
        ("Epoch 1 done", False),
        ("Saved checkpoint_epoch_1.pt", False),
        ("Start of epoch 2", False),
        ("steps_per_epoch: 9, num_epochs=3", True),
    ],
)
def test_a_step_may_start_over_once_an_epoch_is_mentioned(line, is_global):
    assert read(f"{steps(1, 9)}{line}\n").progress.is_global == is_global


def test_a_global_counter_at_its_total_is_a_sign_of_the_end():
    assert (read(steps(98, 99)).signs().finished, read(steps(99, 100)).signs().finished) == (False, True)


def test_a_resumed_trainer_starts_where_its_bar_jumps_to():
    text = bar(2, 2, "Loading checkpoint shards: ") + "\n" + bar(0, 900) + bar(501, 900) + bar(502, 900)
    text += "\n{'loss': 0.29, 'learning_rate': 8e-06, 'epoch': 2.27}\n" + bar(1, 20) + bar(20, 20)
    progress = read(text).progress
    assert (progress.first_step, progress.step, progress.total, progress.is_global) == (501, 502, 900, True)
    assert (progress.loss, progress.rate) == (0.29, 0.4)


def test_a_plain_bar_gives_way_to_the_training_bar_but_not_to_evaluation():
    text = bar(1, 50) + bar(50, 50) + bar(0, 300) + bar(7, 300) + bar(1, 20) + bar(20, 20)
    progress = read(text).progress
    assert (progress.first_step, progress.step, progress.is_global) == (7, 7, False)


def test_a_counter_is_global_only_once_it_has_crossed_an_epoch():
    assert read("epoch 1 step 9 loss 1.0\nepoch 2 step 10 loss 1.0\n").progress.is_global
    assert not read("Iters: 0 loss 1.0\nIters: 90 loss 1.0\nIters: 0 loss 1.0\n").progress.is_global


def test_announcements():
    text = "Resuming from step 40\n" + steps(41, 50) + "Saving model checkpoint to out/checkpoint-50\n"
    account = read(text + "No checkpoint saved at step 7\nTraining completed\n")
    progress = account.progress
    assert (progress.resumed_from, progress.first_step, progress.step) == (40, 41, 50)
    assert (progress.checkpoints, progress.checkpoint_step, progress.finished) == (1, 50, True)
    assert account.facts["checkpoint_path"] == "out/checkpoint-50"
    assert not read(text + "Training completed\n" + steps(51, 52)).progress.finished


def test_losses_that_stay_nan_are_counted():
    account = read(steps(1, 2) + "step 3/100 loss nan\nstep 4/100 loss inf\nstep 5/100 loss: info\n")
    assert (account.progress.non_finite_losses, account.diagnose().cause) == (2, "numerics")
    assert read("step 1 loss nan\nstep 2 loss nan\nstep 3 loss 2.0 (nan)\n").diagnose().cause == "none"


def test_a_flood_keeps_its_first_and_last_step():
    text = "".join(f"step {step}\n" for step in range(7, 90_001))
    progress = read(text + "".join(f"eval step {step}\n" for step in range(500))).progress
    assert (progress.first_step, progress.step) == (7, 90_000)


def test_an_unfinished_bar_or_prompt_is_read_once_it_rests():
    account = Account(Rulebook.load())
    account.feed("err", bar(5, 9, "Training: ").encode(), 1.0)
    account.feed("out", b"> /a.py(3)f()\n(Pdb) ", 1.0)
    account.settle(1.01)
    assert (account.progress.step, account.signs().at_prompt) == (None, False)
    account.settle(1.3)
    assert (account.progress.step, account.signs().at_prompt) == (5, True)
    account.feed("err", (bar(6, 9, "Training: ") + "\n").encode(), 2.0)
    assert not account.signs().at_prompt


def test_a_custom_progress_line():
    progress = read("gen <3> of 9\ngen <4> of 9\n", progress=[r"<(?P<step>\d+)> of (?P<total>\d+)"]).progress
    assert (progress.first_step, progress.step, progress.total) == (3, 4, 9)
    assert read("ping\n", progress=["ping"]).signs().advanced_at == 0
    with pytest.raises(UsageError, match="unknown group 'stp'"):
        Rulebook.load(progress=[r"(?P<stp>\d+)"])


def test_a_plain_bar_is_global_at_once_if_its_total_is_expected():
    account = Account(Rulebook.load())
    account.expect_steps(900)
    account.feed("err", (bar(0, 900) + bar(1, 900) + "\n").encode(), 0.0)
    assert (account.progress.first_step, account.progress.is_global) == (1, True)
